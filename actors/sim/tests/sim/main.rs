//! The simulator, through its public API.

extern crate grainery_runtime as grainery;

mod chaos;
mod disks;
mod failures;
mod fixtures;
mod grains;
mod links;
mod network;
mod replay;
mod silos;
mod time;
