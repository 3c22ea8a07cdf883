//! The gRPC services, transport and client, over loopback.

mod admin;
mod client;
mod compatibility;
mod credentials;
mod fuzz;
mod hosting;
mod limits;
mod peers;
mod support;
mod tls;
