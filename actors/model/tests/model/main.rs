//! The model's laws and formats.
