# From the clone: conda env create -f environment.yml && conda activate loader-repro
name: loader-repro
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - make
  - pip:
      - -c constraints.txt
      - -e .[dev]
