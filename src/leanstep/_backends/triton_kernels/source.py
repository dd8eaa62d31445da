"""Prints a program as Triton source.

`uniforms` computes what is the same for a whole job: that is float64 work, done once and not in
every thread. It is all of a control program. `sweep` gives each chunk (see `Tables`) to one GPU
program, which walks it in *tiles* of (segments, BLOCK) elements. `add_chunks` adds up each job's
sums in a fixed order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from leanstep._backends.table import Column, columns, table_width
from leanstep._backends.triton_kernels.expressions import (
    COMBINER,
    DTYPE,
    expression,
    item_dtype,
    pointer,
)
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, REDUCTION_IDENTITY, Buffer, Level, Type, Value, Variable

JOBS_PER_PROGRAM = 128
_VECTOR_BITS = 128
_SLOT_DTYPE = DTYPE | {Type.BOOL: "tl.int32"}

ADD_CHUNKS = """
def add_chunks(chunk_sums, bounds, places, scalars):
    job, position, width = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first, stop = tl.load(bounds + job), tl.load(bounds + job + 1)
    total = tl.full((1024,), 0, tl.float64)
    while first < stop:
        chunk = first + tl.arange(0, 1024)
        total += tl.load(chunk_sums + chunk * width + position, mask=chunk < stop, other=0.0)
        first += 1024
    place = tl.load(places + job.to(tl.int64) * width + position)
    tl.store(scalars + place, tl.reduce(total, 0, plus))
"""


def uniform_values(program: Program) -> list[Value]:
    """The per-tensor values that `uniforms` leaves for `sweep`, each in an 8-byte slot."""
    used = [arg for node in program.nodes if node.level > Level.TENSOR for arg in node.args]
    used += [*program.stores.values(), *program.sums.values()]
    if program.skip is not None:
        used.append(program.skip)
    return [value for value in dict.fromkeys(used) if value.level is Level.TENSOR]


def uniforms_source(program: Program) -> str:
    text = _Text(program)
    with text.under("def uniforms(jobs, scalars, slots, job_count):"):
        first = f"tl.program_id(0).to(tl.int64) * {JOBS_PER_PROGRAM}"
        text.add(f"job = {first} + tl.arange(0, {JOBS_PER_PROGRAM})")
        text.add("exists = job < job_count")
        for node in program.nodes:
            if node.op in ("scalar", "variable"):
                loaded = f"tl.load({_pointer_to(program, node.attribute)}, mask=exists, other=1)"
                text.assign(node, f"{loaded}.to(tl.float64)")
            elif node.level <= Level.TENSOR:
                text.compute(node)
        values = uniform_values(program)
        for slot, node in enumerate(values):
            dtype = _SLOT_DTYPE[node.type]
            place = pointer(f"slots + job * {len(values)} + {slot}", dtype)
            text.add(f"tl.store({place}, {text.names[node]}.to({dtype}), mask=exists)")
        for key, node in program.outputs.items():
            value = f"{text.names[node]}.to(tl.{'float64' if isinstance(key, str) else key.dtype})"
            text.add(f"tl.store({_pointer_to(program, key)}, {value}, mask=exists)")
    return str(text)


def _pointer_to(program: Program, key: str | Variable) -> str:
    field = f"jobs + job * {table_width(program)} + {columns(program)[key]}"
    entry = f"tl.load({field}, mask=exists, other=0)"
    return f"scalars + {entry}" if isinstance(key, str) else pointer(entry, f"tl.{key.dtype}")


def sweep_source(program: Program, compact: frozenset[str]) -> str:
    """`compact` is that of the jobs: if it is not empty, they list their rows."""
    return str(_Sweep(program, compact))


class _Text:
    def __init__(self, program: Program) -> None:
        self.names = {node: f"v{number}" for number, node in enumerate(program.nodes)}
        self._lines: list[str] = []
        self._depth = 0

    def __str__(self) -> str:
        return "\n".join([*self._lines, ""])

    def add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def under(self, heading: str) -> Iterator[None]:
        self.add(heading)
        self._depth += 1
        yield
        self._depth -= 1

    def assign(self, node: Value, value: str) -> None:
        self.add(f"{self.names[node]} = {value}")

    def compute(self, node: Value) -> None:
        self.assign(node, expression(node, [self.names[arg] for arg in node.args]))


class _Sweep(_Text):
    """The walk is printed twice, and each chunk takes the vector form if its addresses allow.

    Deciding in the kernel keeps a bucket to one launch, and stays right when gradients move.
    """

    def __init__(self, program: Program, compact: frozenset[str]) -> None:
        super().__init__(program)
        self._program, self._compact = program, compact
        self._numbers = {buffer: number for number, buffer in enumerate(program.buffers)}
        self._streamed = [buffer for buffer in program.buffers if not buffer.per_block]
        # One count of elements for all buffers, so that no value has to change threads.
        widest = max((buffer.storage.bits for buffer in self._streamed), default=32)
        self._vector = _VECTOR_BITS // max(16, widest)

        heading = "chunks, jobs, slots, chunk_sums, TILE: tl.constexpr, SCALAR_TILE: tl.constexpr"
        with self.under(f"def sweep({heading}):"):
            self._read_tables()
            for node in dict.fromkeys(program.sums.values()):
                self.add(f"sum_{self.names[node]} = tl.full((TILE, {BLOCK}), 0, tl.float64)")
            with self.under(f"if {self._aligned()}:"):
                self._walk("TILE", self._vector)
            with self.under("else:"):
                # Sums keep their tile, so that their order does not depend on an address.
                self._walk("TILE" if program.sums else "SCALAR_TILE", 1)
            for position, node in enumerate(program.sums.values()):
                total = f"tl.reduce(tl.reduce(sum_{self.names[node]}, 1, plus), 0, plus)"
                place = f"chunk_sums + chunk * {len(program.sums)} + {position}"
                self.add(f"tl.store({place}, {total})")

    def _read_tables(self) -> None:
        program = self._program
        self.add("chunk = tl.program_id(0).to(tl.int64)")
        self.add("entry = chunks + chunk * 3")
        self.add("job, first = tl.load(entry), tl.load(entry + 1)")
        self.add("count = tl.load(entry + 2).to(tl.int32)")
        self.add(f"fields = jobs + job * {table_width(program)}")
        for column in Column:
            self.add(f"{column.name.lower()} = tl.load(fields + {column.value})")
        for buffer, number in self._numbers.items():
            self.add(f"address{number} = tl.load(fields + {columns(program)[buffer]})")
        self.add(f"per_row = (row_length + {BLOCK - 1}) >> {_log2(BLOCK)}")
        self.add("first_row = first // per_row")
        self.add("first_segment = (first - first_row * per_row).to(tl.uint32)")

        for node in program.nodes:
            if node.level is Level.CONSTANT:
                self.compute(node)
        values = uniform_values(program)
        self.add(f"own_slots = slots + job * {len(values)}")
        for slot, node in enumerate(values):
            loaded = f"tl.load({pointer(f'own_slots + {slot}', _SLOT_DTYPE[node.type])})"
            self.assign(node, f"{loaded} != 0" if node.type is Type.BOOL else loaded)
        if program.skip is not None:
            self.add(f"count = tl.where({self.names[program.skip]}, 0, count)")

    def _vector_bytes(self, buffer: Buffer) -> int:
        return max(1, self._vector * buffer.storage.bits // 8)

    def _aligned(self) -> str:
        """Whether every vector of the chunk is aligned, and none hangs over the end of a row."""
        stray = [
            f"(address{self._numbers[buffer]} & {self._vector_bytes(buffer) - 1})"
            for buffer in self._streamed
        ]
        even_rows = f"(row_length & {self._vector - 1}) == 0"
        if self._compact:
            fits = even_rows
        else:  # so that in a long vector of odd length only the last chunk is slow
            fits = f"({even_rows}) | ((first + count) * {BLOCK} <= row_length)"
        return f"(({' | '.join(stray) or 0}) == 0) & ({fits})"

    def _walk(self, tile: str, vector: int) -> None:
        program = self._program
        self.add(f"stride = {_rounded('row_length', vector)}")
        for buffer, number in self._numbers.items():
            base = pointer(f"address{number}", item_dtype(buffer.storage))
            if vector > 1 and not buffer.per_block:
                base = f"tl.multiple_of({base}, {self._vector_bytes(buffer)})"
            self.add(f"base{number} = {base}")
        self.add("done = tl.full((), 0, tl.int32)")
        with self.under("while done < count:"):
            self._locate(tile, vector)
            for node in program.nodes:
                if node.op == "load":
                    self._load(node, tile)
            if program.blocked and program.stores:
                # Several threads read each scale or packed byte, and only one of them writes it.
                self.add("tl.debug_barrier()")
            for node in program.nodes:
                if node.level > Level.TENSOR and node.op != "load":
                    self._evaluate(node)
            for buffer, node in program.stores.items():
                self._store(buffer, self.names[node], tile)
            for name in map(self.names.get, dict.fromkeys(program.sums.values())):
                self.add(f"sum_{name} += tl.where(inside1, {name}, 0.0)")
            self.add(f"done += {tile}")

    def _locate(self, tile: str, vector: int) -> None:
        """Name where the tile lies: `insideN` and `at` are for items of N elements."""
        self.add(f"number = done + tl.arange(0, {tile})[:, None]")
        self.add(f"inside{BLOCK} = number < count")
        self.add("segment = first_segment + number.to(tl.uint32)")
        self.add("rows_on = segment // per_row.to(tl.uint32)")
        self.add("row = first_row + rows_on.to(tl.int64)")
        self.add(f"column = (segment - rows_on * per_row.to(tl.uint32)).to(tl.int64) * {BLOCK}")
        length = f"tl.minimum(stride - column, {BLOCK}).to(tl.int32)"
        self.add(f"length = {_rounded(f'tl.where(inside{BLOCK}, {length}, 0)', vector)}")
        listed = f"tl.load({pointer('row_ids', 'tl.int64')} + row, mask=inside{BLOCK}, other=0)"
        self.add(f"listed_row = {listed if self._compact else 'row'}")
        for count in sorted({1, *(buffer.elements_per_item for buffer in self._streamed)}):
            self.add(f"items{count} = tl.arange(0, {BLOCK // count})[None, :]")
            self.add(f"inside{count} = items{count} < {_in_items('length', count, vector)}")
        for buffer, number in self._numbers.items():
            count = buffer.elements_per_item
            row = "row" if buffer.name in self._compact else "listed_row"
            width, column = _in_items("stride", count, vector), _in_items("column", count, BLOCK)
            within = "" if buffer.per_block else f" + items{count}"
            self.add(f"at{number} = base{number} + ({row} * {width} + {column}){within}")

    def _load(self, node: Value, tile: str) -> None:
        buffer: Buffer = node.attribute
        count, bits = buffer.elements_per_item, buffer.storage.bits
        loaded = f"tl.load(at{self._numbers[buffer]}, mask=inside{count}, other=0)"
        value = f"{loaded}.to({DTYPE[node.type]})"
        if count > 1 and not buffer.per_block:
            fields = f"({value}[:, :, None] >> {_shifts(buffer)}) & {(1 << bits) - 1}"
            value = f"tl.reshape({fields}, ({tile}, {BLOCK}))"
        self.assign(node, value)

    def _evaluate(self, node: Value) -> None:
        if node.op == "index":
            start = "(listed_row * index_pitch + first_index + column).to(tl.int32)"
            self.assign(node, f"tl.add({start}, items1, sanitize_overflow=False)")
        elif node.op in REDUCTION_IDENTITY:
            terms = f"tl.where(inside1, {self.names[node.args[0]]}, {REDUCTION_IDENTITY[node.op]})"
            self.assign(node, f"tl.reduce({terms}, 1, {COMBINER[node.op]})[:, None]")
        else:
            self.compute(node)

    def _store(self, buffer: Buffer, value: str, tile: str) -> None:
        count, bits = buffer.elements_per_item, buffer.storage.bits
        if count > 1 and not buffer.per_block:
            fields = f"tl.where(inside1, {value} & {(1 << bits) - 1}, 0)"
            grouped = f"tl.reshape({fields}, ({tile}, {BLOCK // count}, {count}))"
            value = f"tl.reduce({grouped} << {_shifts(buffer)}, 2, plus)"
        value = f"{value}.to({item_dtype(buffer.storage)})"
        self.add(f"tl.store(at{self._numbers[buffer]}, {value}, mask=inside{count})")


def _rounded(length: str, vector: int) -> str:
    """Changes nothing that an aligned chunk reaches, but lets the compiler see the alignment."""
    return f"({length} >> {_log2(vector)}) * {vector}"


def _in_items(elements: str, per_item: int, multiple: int) -> str:
    """How many items hold `elements`, which is known to be a multiple of `multiple`."""
    if per_item == 1:
        return elements
    if multiple % per_item == 0:
        return f"({elements} // {per_item})"
    return f"(({elements} + {per_item - 1}) >> {_log2(per_item)})"


def _shifts(buffer: Buffer) -> str:
    return f"(tl.arange(0, {buffer.elements_per_item}) * {buffer.storage.bits})[None, None, :]"


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
