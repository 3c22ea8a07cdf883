//! The model's laws and formats.

mod decoding;
mod laws;
mod pages;
mod sites;
