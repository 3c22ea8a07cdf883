pub mod certificates;
pub mod child;
pub mod database;
pub mod disk;
pub mod load;
pub mod plan;
pub mod site;

use std::{
    env,
    net::{SocketAddr, TcpListener},
    process::Command,
};

use bytes::Bytes;
use grainery::storage::{Batch, ETag, Storage, StorageError};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub const SECRET: &str = "a secret for tests only";

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// How many times to repeat a fault, unless `GRAINERY_ROUNDS` says otherwise.
pub fn rounds(default: u64) -> u64 {
    env::var("GRAINERY_ROUNDS").map_or(default, |rounds| rounds.parse().unwrap())
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Not on 127.0.0.1, where an outgoing connection could take the port while its server is down.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.2:0").unwrap().local_addr().unwrap()
}

pub fn filler(seed: u64, len: usize) -> Bytes {
    let mut block = [0; 251];
    ChaCha8Rng::seed_from_u64(seed).fill_bytes(&mut block);
    Bytes::from(block.repeat(len.div_ceil(block.len()))).slice(..len)
}

pub async fn put(
    storage: &dyn Storage,
    key: impl Into<Bytes>,
    value: impl Into<Bytes>,
) -> Result<(), StorageError> {
    let mut batch = Batch::new(ETag(1));
    batch.put(key, value);
    storage.commit(batch).await
}

pub async fn get(storage: &dyn Storage, key: &str) -> Result<Option<Bytes>, StorageError> {
    Ok(storage.read(key.as_bytes()).await?.map(|row| row.value))
}
