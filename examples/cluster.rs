//! Three silos in one process: grains spread over them, and outlive the one that is killed.
//!
//! Run it with `cargo run --example cluster`.

use std::time::Duration;

use grainery::{
    Grain, Persistent, Result,
    sim::{self, Cluster, Failure, Sim},
};

const PAGES: [&str; 6] = ["home", "news", "shop", "help", "jobs", "blog"];

#[derive(Grain)]
#[grain(name = "visits", key = String)]
struct Visits {
    count: Persistent<u64>,
}

#[grainery::methods]
impl Visits {
    pub async fn add(&mut self) -> Result<u64> {
        self.count.update(|count| *count += 1).await?;
        Ok(*self.count)
    }
}

async fn visit_every_page(cluster: &Cluster, expected: u64) -> Result<()> {
    for page in PAGES {
        let visits = cluster.grain::<Visits>(page);
        let count = visits.add().await?;
        let silo = cluster.silo_of(&visits).expect("a grain that has just answered is active");
        println!("  {page}: visit {count}, on {silo}");
        assert_eq!(count, expected);
    }
    Ok(())
}

async fn story(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(3).grain::<Visits>().start().await?;
    println!("Three silos share the grains.");
    visit_every_page(&cluster, 1).await?;

    let victim = cluster.silo_of(&cluster.grain::<Visits>("home")).expect("it is active");
    cluster.kill(victim);
    sim.advance(Duration::from_secs(60)).await;
    println!("A minute after {victim} was killed, its grains live elsewhere.");
    visit_every_page(&cluster, 2).await?;

    cluster.restart_all().await?;
    println!("The counts outlast a power cut too.");
    visit_every_page(&cluster, 3).await
}

fn main() -> std::result::Result<(), Failure> {
    sim::run(1, story).outcome
}

#[sim::test]
async fn the_story_holds_for_other_seeds(sim: Sim) -> Result<()> {
    story(sim).await
}
