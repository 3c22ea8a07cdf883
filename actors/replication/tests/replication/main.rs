//! Replication, through its public API and on virtual time.

mod chaos;
mod coordinator;
mod exports;
mod faults;
mod flow;
mod membership;
mod pressure;
mod receiving;
mod reseed;
mod retry;
mod seeding;
mod setup;
mod shipping;
mod support;
mod transports;
mod verify;
