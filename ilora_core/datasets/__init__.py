"""Downloading published data sets, and converting them to task folders."""
