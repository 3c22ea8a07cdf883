//! Trees on one site, through their public API.

extern crate grainery_runtime as grainery;

mod aliases;
mod atomic;
mod backups;
mod damage;
mod exports;
mod formats;
mod gate;
mod grains;
mod log;
mod modes;
mod observers;
mod overlays;
mod random;
mod reaping;
mod scans;
mod support;
mod values;
