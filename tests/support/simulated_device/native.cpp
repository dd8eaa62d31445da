// Fills the CUDA slots that torch's CPU build leaves empty: the device guard, which autograd uses to
// follow streams, the hooks that say whether there is a GPU, and the allocators.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using namespace c10;

namespace {

constexpr int kDevices = 2;
constexpr int kPinnedHost = -1;
constexpr size_t kGranule = 512;

// Streams and events live in Python. Stream n is the default stream of device n.
thread_local DeviceIndex active_device = 0;
thread_local int64_t current_streams[kDevices] = {0, 1};
int64_t (*record_event)(int64_t stream);
void (*wait_for_event)(int64_t event, int64_t stream);

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kCUDA, active_device}; }
  void setDevice(Device device) const override { active_device = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override {
    DeviceIndex index = device.has_index() ? device.index() : active_device;
    return Stream(Stream::UNSAFE, Device(kCUDA, index), current_streams[index]);
  }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::UNSAFE, device, device.index());
  }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }
  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    *event = reinterpret_cast<void*>(record_event(stream.id()));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) wait_for_event(reinterpret_cast<int64_t>(event), stream.id());
  }
};

// A block of device memory, or of pinned host memory.
struct Block {
  size_t size;
  int device;
  int64_t stream;
  bool is_live;
  bool is_reusable;
};

struct Usage {
  int64_t held, peak, cap;
};

// These are never destroyed, since tensors may be freed after the process has begun to exit.
std::mutex& mutex = *new std::mutex;
auto& blocks = *new std::map<char*, Block>;
auto& free_blocks = *new std::map<std::pair<int64_t, size_t>, std::vector<char*>>;
Usage usages[kDevices];

auto block_around(const void* address) {
  char* byte = static_cast<char*>(const_cast<void*>(address));
  auto found = blocks.upper_bound(byte);
  if (found == blocks.begin()) return blocks.end();
  --found;
  return byte < found->first + found->second.size ? found : blocks.end();
}

// New memory holds NaNs, so that reading it too early shows.
char* new_memory(size_t size) {
  return static_cast<char*>(memset(aligned_alloc(kGranule, size), 0xFF, size));
}

size_t rounded_up(size_t size) { return (size + kGranule - 1) / kGranule * kGranule; }

void release(void* address) {
  std::lock_guard<std::mutex> lock(mutex);
  Block& block = blocks[static_cast<char*>(address)];
  block.is_live = false;
  usages[block.device].held -= block.size;
  if (block.is_reusable) {
    free_blocks[{block.stream, block.size}].push_back(static_cast<char*>(address));
  }
}

// As torch's own does, it hands a freed block to the same stream again at once.
struct PoolAllocator final : Allocator {
  DataPtr allocate(size_t wanted) override {
    Device device(kCUDA, active_device);
    if (!wanted) return {nullptr, device};
    std::lock_guard<std::mutex> lock(mutex);
    size_t size = rounded_up(wanted);
    Usage& usage = usages[active_device];
    TORCH_CHECK_WITH(OutOfMemoryError, usage.held + int64_t(size) <= usage.cap,
                     "CUDA out of memory. Tried to allocate ", size, " bytes beside ", usage.held,
                     ", under a cap of ", usage.cap);
    int64_t stream = current_streams[active_device];
    auto& candidates = free_blocks[{stream, size}];
    if (candidates.empty()) candidates.push_back(new_memory(size));
    char* address = candidates.back();
    candidates.pop_back();
    blocks[address] = {size, active_device, stream, true, true};
    usage.held += size;
    usage.peak = std::max(usage.peak, usage.held);
    return {address, address, release, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} device_allocator;

// torch's reuses a block once its copies have ended. Never reusing one is as safe.
struct PinnedAllocator final : Allocator {
  DataPtr allocate(size_t wanted) override {
    std::lock_guard<std::mutex> lock(mutex);
    size_t size = rounded_up(wanted + 1);
    char* address = new_memory(size);
    blocks[address] = {size, kPinnedHost, 0, true, false};
    return {address, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_allocator;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return active_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  bool isPinnedPtr(const void* address) const override {
    std::lock_guard<std::mutex> lock(mutex);
    auto found = block_around(address);
    return found != blocks.end() && found->second.device == kPinnedHost;
  }
};

struct OnDevice {
  DeviceIndex previous = active_device;
  OnDevice(std::optional<Device> device) {
    if (device && device->has_index()) active_device = device->index();
  }
  ~OnDevice() { active_device = previous; }
};

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                 std::optional<Device> device, std::optional<bool>,
                 std::optional<MemoryFormat> format) {
  OnDevice on_device(device);
  return at::detail::empty_generic(size, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef strides, std::optional<ScalarType> dtype,
                         std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  OnDevice on_device(device);
  return at::detail::empty_strided_generic(size, strides, &device_allocator,
                                           DispatchKeySet(DispatchKey::CUDA),
                                           dtype_or_default(dtype));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

extern "C" {

void start(decltype(record_event) record, decltype(wait_for_event) wait) {
  record_event = record;
  wait_for_event = wait;
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new Guard);
  SetAllocator(kCUDA, &device_allocator);
  // torch keeps the first hooks that it has made, so ours are built in their place.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  at::globalContext().lazyInitDevice(kCUDA);
}

int get_device() { return active_device; }
void set_device(int device) { active_device = device; }
int get_stream(int device) { return current_streams[device]; }
void set_stream(int device, int stream) { current_streams[device] = stream; }
Usage* get_usage(int device) { return &usages[device]; }

// Returns the start of the block that holds an address and fills in `block`, or returns null.
char* find_block(void* address, Block* block) {
  std::lock_guard<std::mutex> lock(mutex);
  auto found = block_around(address);
  if (found == blocks.end()) return nullptr;
  *block = found->second;
  return found->first;
}

// For `record_stream`, after which torch reuses a block only when the other stream is done with it.
void never_reuse(void* address) {
  std::lock_guard<std::mutex> lock(mutex);
  auto found = block_around(address);
  if (found != blocks.end()) found->second.is_reusable = false;
}

void register_host(char* address, size_t size) {
  std::lock_guard<std::mutex> lock(mutex);
  blocks[address] = {size, kPinnedHost, 0, true, false};
}

void unregister_host(char* address) {
  std::lock_guard<std::mutex> lock(mutex);
  blocks.erase(address);
}

// Keeps no values, which is all that FSDP needs. Returns whether there was room.
bool resize_storage(StorageImpl* storage, size_t size) {
  OnDevice on_device(storage->device());
  try {
    storage->set_data_ptr_noswap(device_allocator.allocate(size));
  } catch (const OutOfMemoryError&) {
    return false;
  }
  storage->set_nbytes(size);
  return true;
}

}  // extern "C"
