site_name: leanstep
site_dir: out/docs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
nav:
  - Start:
      - choosing-a-setting.md
      - run.md
      - compare.md
      - integrations.md
      - optimizers.md
  - Train:
      - checkpoints.md
      - options.md
      - parameter-groups.md
      - mixed-precision.md
      - cast-weights.md
      - offload.md
      - step-in-backward.md
      - muon.md
      - weight-average.md
      - state.md
      - migration.md
      - paddle.md
  - Scale:
      - gpu.md
      - sharding.md
      - qadam.md
  - Measurements:
      - benchmarks.md
      - convergence.md
      - gpu-results.md
  - Look up:
      - api.md
      - command-line.md
      - formats.md
      - platforms.md
      - adding-a-rule.md
      - design.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warnings: false }
            filters: ["!^_", "!^rules$", "!^(to|shift_signed|from_fp16)$"]
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
