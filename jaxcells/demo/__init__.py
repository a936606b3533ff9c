"""The job behind `python -m jaxcells`: a stiff LSTM learns to tell nine speakers apart."""
