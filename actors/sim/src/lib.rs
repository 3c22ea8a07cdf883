//! Grainery's test cluster, which replays any failure from a seed.
//!
//! It runs the shipped runtime in one process, on one virtual clock, with a simulated network and
//! simulated storage. A test needs no flags, ports or sleeps, and can run beside any other.
//!
//! Mark a test with [`macro@test`], and it is given a [`Sim`]. From that come a [`Cluster`] to
//! drive, a [`Route`] or a [`Disk`] to break, and [`Chaos`] to choose the faults. To run seeds
//! without the macro, use [`run`] and [`search`].

extern crate grainery_runtime as grainery;

mod chaos;
mod cluster;
pub mod conformance;
mod dice;
mod disk;
mod hosts;
mod mishap;
mod net;
mod run;
mod seed;
mod sim;
mod trace;

pub use grainery_macros::sim_test as test;
pub use grainery_runtime::observe::Point;

pub use self::{
    chaos::Chaos,
    cluster::{Cluster, ClusterBuilder, Hold, Node},
    dice::Dice,
    disk::{Backup, Disk},
    hosts::{Hosts, SiloId},
    mishap::Mishap,
    net::{LinkError, Links, Route},
    run::{Failure, Run, Verdict, run, run_real_time, search, shrink},
    seed::{BadSeed, Seed},
    sim::Sim,
    trace::{Entry, Trace, What},
};
