site_name: gaussjax
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: readthedocs
validation:
  anchors: warn
nav:
  - index.md
  - The algebra: [gaussians.md, structures.md, inference.md, numerics.md]
  - Exact models: [mixtures.md, regression.md, kalman.md, approximations.md]
  - Deep models: [training.md, diffusion.md, anomaly.md]
  - In your program: [interop.md, saving.md, plots.md, devices.md]
  - performance.md
  - architecture.md
  - reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
