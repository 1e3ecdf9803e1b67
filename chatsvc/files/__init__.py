"""Uploaded images and documents: finding out what they are, and preparing them for models."""
