site_name: leanstep
site_dir: out/docs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
nav:
  - Start:
      - Home: index.md
      - first-run.md
      - choosing-a-setting.md
      - optimizers.md
  - Guides:
      - run.md
      - compare.md
      - integrations.md
      - checkpoints.md
      - sharding.md
      - offload.md
      - cast-weights.md
      - step-in-backward.md
      - mixed-precision.md
      - parameter-groups.md
      - weight-average.md
      - muon.md
      - qadam.md
      - gpu.md
      - migration.md
      - paddle.md
  - Reference:
      - api.md
      - options.md
      - command-line.md
      - compatibility.md
      - state.md
      - formats.md
      - platforms.md
  - Results:
      - benchmarks.md
      - gpu-results.md
      - convergence.md
  - Develop:
      - design.md
      - adding-a-rule.md
      - testing.md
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
