//! The store beside Valkey, PostgreSQL and bare sled, with every acknowledged write on disk.
//!
//! `cargo bench --bench store -- WORD` runs the rows whose names hold the word, and
//! `GRAINERY_BENCH_WITHOUT=PostgreSQL` leaves a system out. Servers are started
//! on loopback, with their data in `/var/tmp`. `docs/benchmarks.md` describes the method.

#![allow(clippy::disallowed_methods, reason = "benchmarks run on the real clock")]

mod data;
mod load;
mod report;
mod rows;
#[path = "../support/mod.rs"]
mod support;
mod systems;

fn main() {
    support::runtime().block_on(async {
        rows::replication::run().await;
        rows::writes::run().await;
        rows::reads::run().await;
        rows::ycsb::run().await;
        rows::features::run().await;
        rows::operations::run().await;
    });
}
