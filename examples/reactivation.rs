//! A grain is deactivated, on request and by idling, and comes back with its state.
//!
//! Run it with `cargo run --example reactivation`.

use std::time::Duration;

use grainery::{
    DeactivationReason, Grain, Persistent, Result,
    sim::{self, Failure, Sim},
};

#[derive(Grain)]
#[grain(name = "cart", key = String)]
struct Cart {
    items: Persistent<Vec<String>>,
    /// Not stored, so each activation counts from zero.
    added_since_waking: usize,
}

#[grainery::methods]
impl Cart {
    /// Gives the number of items, and how many of them this activation has added.
    pub async fn add(&mut self, item: String) -> Result<(usize, usize)> {
        println!("  adding {item}");
        self.items.update(|items| items.push(item)).await?;
        self.added_since_waking += 1;
        Ok((self.items.len(), self.added_since_waking))
    }

    #[on_activate]
    async fn opened(&mut self) -> Result<()> {
        println!("  activated, holding {:?}", *self.items);
        Ok(())
    }

    #[on_deactivate]
    async fn closing(&mut self, reason: DeactivationReason) -> Result<()> {
        println!("  deactivated: {reason:?}");
        Ok(())
    }
}

async fn story(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(2).grain::<Cart>().start().await?;
    let cart = cluster.grain::<Cart>("ada");

    println!("The first call activates the cart.");
    cart.add("tea".into()).await?;
    assert_eq!(cart.add("milk".into()).await?, (2, 2));

    println!("The test deactivates it, and the next call brings it back.");
    cluster.deactivate(&cart).await?;
    assert_eq!(cart.add("honey".into()).await?, (3, 1));

    println!("Twenty idle minutes pass, in no real time.");
    sim.advance(Duration::from_secs(20 * 60)).await;
    assert_eq!(cluster.silo_of(&cart), None);
    assert_eq!(cart.add("lemon".into()).await?, (4, 1));

    assert_eq!(cluster.activations(&cart), 3);
    Ok(())
}

fn main() -> std::result::Result<(), Failure> {
    sim::run(1, story).outcome
}

#[sim::test]
async fn the_story_holds_for_other_seeds(sim: Sim) -> Result<()> {
    story(sim).await
}
