"""Sensor anomaly detection with an LSTM-VAE."""
