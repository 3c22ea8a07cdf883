//! Storage providers and the network transport, on real disks, sockets and processes.

mod conformance;
mod disk;
mod faults;
mod network;
mod postgres;
mod processes;
mod sled;
mod soak;
pub mod support;
mod tcp;
