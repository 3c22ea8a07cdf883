//! The `grainery` command, run as real processes.

mod backup;
mod commands;
mod crashes;
mod demo;
mod mistakes;
mod postgres;
mod records;
mod server;
pub mod support;
