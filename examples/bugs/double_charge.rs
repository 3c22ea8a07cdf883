//! A till retries a charge that failed, though the charge may have gone through.

use std::time::Duration;

use grainery::{Grain, Persistent, Result, sim::Sim};

use crate::Version;

pub const SYMPTOM: &str = "an order was charged twice";

#[derive(Grain)]
#[grain(name = "card", key = String)]
struct Card {
    charged_orders: Persistent<Vec<u32>>,
    #[inject]
    version: Version,
}

#[grainery::methods]
impl Card {
    pub async fn charge(&mut self, order: u32) -> Result<()> {
        if self.version == Version::Fixed && self.charged_orders.contains(&order) {
            return Ok(());
        }
        self.charged_orders.update(|orders| orders.push(order)).await
    }

    pub fn statement(&self) -> Vec<u32> {
        self.charged_orders.to_vec()
    }
}

pub async fn test(sim: Sim, version: Version) -> Result<()> {
    let cluster = sim.cluster().silos(3).grain::<Card>().service(version).start().await?;
    let card = cluster.grain::<Card>("ada");
    let orders: Vec<u32> = (1..=10).collect();
    let shopping = async {
        for &order in &orders {
            while card.charge(order).await.is_err() {
                sim.advance(Duration::from_secs(1)).await;
            }
            sim.advance(Duration::from_secs(5)).await;
        }
    };
    sim.chaos().during(shopping).await?;
    assert_eq!(card.statement().await?, orders, "{SYMPTOM}");
    Ok(())
}
