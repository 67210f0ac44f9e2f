# From the repository's root: conda env create -f environment.yml
name: sink-explorer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - accelerate>=1.10
  - anywidget>=0.9.21
  - beautifulsoup4>=4.12
  - filelock>=3.13
  - filetype>=1.2
  - huggingface_hub>=1.5
  - ipykernel>=6.29
  - ipython>=8.10
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.4
  - numpy>=2
  - packaging>=24
  - pandas>=2.2
  - plotly>=5.24.1
  - psutil>=5.9.5
  - pyarrow>=18
  - pytorch>=2.10
  - safetensors>=0.6
  - scipy>=1.13
  - tqdm>=4.66
  - transformers>=5.17,<6
  - voila>=0.5.11
  - pip
  - pip:
      - .
