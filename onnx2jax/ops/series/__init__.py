"""Operators on series in time: recurrent layers and Fourier transforms."""
