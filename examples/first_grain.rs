//! A counter that keeps its value on disk, from one run of this program to the next.

use std::sync::Arc;

use grainery::{Grain, Persistent, Result, Silo, storage::Sled};

#[derive(Grain)]
#[grain(name = "counter", key = String)]
struct Counter {
    count: Persistent<u64>,
}

#[grainery::methods]
impl Counter {
    /// Returns once the new value is on disk.
    pub async fn add(&mut self, n: u64) -> Result<u64> {
        self.count.update(|count| *count += n).await?;
        Ok(*self.count)
    }
}

#[tokio::main]
async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let storage = Sled::open(std::env::temp_dir().join("grainery-first-grain"))?;
    let silo = Silo::builder().storage(Arc::new(storage)).grain::<Counter>().start().await?;

    // Nothing creates the grain: its first call activates it and loads its state.
    let runs = silo.grain::<Counter>("runs");
    println!("This is run number {}.", runs.add(1).await?);

    silo.stop().await;
    Ok(())
}
