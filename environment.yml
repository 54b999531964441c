# From the root of a clone: conda env create -f environment.yml && conda activate qwlab
name: qwlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r requirements.txt
      - -e .
