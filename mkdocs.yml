# The manual as a site. scripts/docs builds it.
site_name: Roundel
site_dir: build/site
use_directory_urls: false # So that the pages also work when they are opened as files.
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another host.
  navigation_depth: 2
extra_css: [site.css]

hooks: [scripts/lib/site_links.py]
watch: [README.md, CHANGELOG.md, bindings/python/horovod]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [bindings/python]
          options:
            allow_inspection: false # Read the sources, so that no framework need be installed.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "!^on_(train|test|epoch|batch)_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Getting started:
      - Overview: index.md
      - install.md
      - tutorial.md
      - guides/moving-from-horovod.md
  - Training:
      - guides/pytorch.md
      - guides/tensorflow.md
      - guides/keras.md
      - guides/jax.md
      - guides/mxnet.md
      - guides/deepmd.md
      - guides/training-tools.md
      - guides/collectives.md
      - guides/shared-memory.md
      - guides/gpu.md
      - guides/gpu-check.md
      - guides/elastic.md
      - guides/resuming.md
  - Scaling up:
      - guides/scaling.md
      - guides/sharding.md
      - guides/one-bit.md
      - guides/torch-distributed.md
  - Starting jobs:
      - guides/hosts.md
      - guides/schedulers.md
      - guides/mpi.md
      - guides/kubernetes.md
      - guides/run-function.md
      - guides/ray.md
      - guides/spark.md
  - Finding faults:
      - guides/troubleshooting.md
      - guides/hangs.md
      - guides/debugging.md
      - guides/replicas.md
      - guides/timeline.md
  - Other languages:
      - guides/c.md
      - guides/cpp.md
      - guides/julia.md
  - Internals:
      - internals/architecture.md
      - internals/extending.md
      - internals/runtime.md
      - internals/rendezvous.md
      - internals/contributing.md
      - internals/launcher.md
      - internals/frameworks.md
      - internals/gpu.md
      - internals/one-bit.md
  - Reference:
      - Python API:
          - Modules: reference/python/index.md
          - reference/python/torch.md
          - reference/python/tensorflow.md
          - reference/python/keras.md
          - reference/python/jax.md
          - reference/python/mxnet.md
          - reference/python/numpy.md
          - reference/python/run.md
          - reference/python/ray.md
          - reference/python/spark.md
          - reference/python/data.md
          - reference/python/common.md
      - reference/horovodrun.md
      - reference/configuration.md
      - reference/failures.md
      - reference/elastic.md
      - reference/formats.md
      - reference/security.md
      - reference/performance.md
      - reference/horovod-differences.md
      - repository/CHANGELOG.md
