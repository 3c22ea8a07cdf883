//! Tests of the facade, through its public API.

mod cli;
mod grpc;
mod providers;
