//! The `grainery` command, run as real processes.

mod backup;
mod commands;
mod crashes;
mod demo;
mod mistakes;
mod postgres;
mod records;
mod server;
mod sim;
pub mod support;
