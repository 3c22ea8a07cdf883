//! Storage providers and the network transport, on real disks, sockets and processes.

mod conformance;
mod disk;
mod network;
mod postgres;
mod processes;
mod sled;
pub mod support;
mod tcp;
