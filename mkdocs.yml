# The manual as a site: `make docs` builds it into build/site.
site_name: tilemul
site_description: Faster matrix products for NumPy, SciPy and PyTorch, with one line
site_dir: build/site
use_directory_urls: false  # so that the pages also open without a server
hooks: [docs/_site/hooks.py]
extra_css: [_site/style.css]
exclude_docs: |
  *.py
  __pycache__
not_in_nav: /source/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, src]

nav:
  - Home: index.md
  - Installing: building.md
  - Tutorials:
      - A NumPy program: tutorial-numpy.md
      - A PyTorch model: tutorial-pytorch.md
  - Guides:
      - NumPy and SciPy:
          - Whole programs: accelerate.md
          - Recipes for libraries: recipes.md
          - einsum and matmul: einsum-and-matmul.md
          - Block-sparse matrices: block-sparse.md
          - Dask: dask.md
      - PyTorch:
          - Whole models: models.md
          - Fused blocks: fused-blocks.md
          - Smaller models: smaller-models.md
          - Products and sparse layers: pytorch.md
          - GPU: gpu.md
      - Arrays and tensors:
          - Convolution: convolution.md
          - Attention and groups: attention-and-groups.md
          - Tuning and threads: tuning-and-threads.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - Dense arrays: reference/numpy.md
      - Sparse and structured: reference/sparse.md
      - PyTorch: reference/torch.md
      - Dask: reference/dask.md
      - Command line: reference/cli.md
      - C interface: c-interface.md
      - Numerics and limits: numerics-and-limits.md
  - Performance: performance.md
  - Internals: architecture.md
  - Contributing: contributing.md
  - Changelog: changelog.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # nothing is loaded from other hosts
  icon:
    logo: material/view-grid
  features: [content.code.copy, navigation.footer, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # reads the sources, so tilemul need not be built
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            line_length: 96
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
