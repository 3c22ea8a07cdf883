//! Virtual actors for Rust.
