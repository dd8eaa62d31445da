site_name: leanstep
site_dir: out/docs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
nav:
  - Start:
      - choosing-a-setting.md
      - integrations.md
      - command-line.md
      - migration.md
  - Train:
      - optimizers.md
      - parameter-groups.md
      - mixed-precision.md
      - muon.md
      - weight-average.md
      - step-in-backward.md
      - checkpoints.md
      - state.md
  - Scale:
      - gpu.md
      - sharding.md
      - qadam.md
  - Look up:
      - api.md
      - formats.md
      - benchmarks.md
      - convergence.md
      - paddle.md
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
