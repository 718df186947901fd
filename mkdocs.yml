# The manual and the API reference as a site: `zensical build --strict` writes it to site/.
site_name: jaxnet
use_directory_urls: false  # so that the pages open from disk, and their links to ../notebooks resolve

nav:
  - Overview: index.md
  - Solving problems: [solving.md, networks.md, tours.md, spins.md, constraints.md, memory.md, convex.md, functions.md]
  - Research: [dynamics.md, noise.md, tuning.md, studies.md, statistics.md, extending.md, jax.md, problems.md, gpu.md]
  - Files and commands: [files.md, graph_files.md, commands.md, pitfalls.md]
  - Background: [claims.md, benchmarks.md, architecture.md]
  - reference.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/equinox_signatures.py]
            inherited_members: [evaluate, replace, settings, to_ising, to_maxcut, to_qubo]
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
