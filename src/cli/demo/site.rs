//! A site of several silos in this process.

use std::{path::Path, sync::Arc, time::Duration};

use futures::future::join_all;
use grainery::{
    GrainId, Silo,
    replication::{InProcess, Replication, ReplicationBuilder},
    storage::Sled,
    transport,
    tree::Trees,
};

use crate::cli::Result;

pub const TREE: &str = "demo";
pub const SILOS: usize = 3;

/// In place of periods of seconds or minutes, which would make a dull show.
const MOMENT: Duration = Duration::from_millis(250);
const LEASE: Duration = Duration::from_secs(1);

pub fn replication(site: &str, peer: &str, network: &InProcess) -> ReplicationBuilder {
    let builder = Replication::builder(Trees::new(site)).peer(peer).enrol(TREE);
    builder.transport(network.clone()).options(|options| {
        options.keepalive = MOMENT;
        options.bootstrap_tick = MOMENT;
        options.ship_backoff_max = MOMENT;
    })
}

pub struct Site {
    silos: Vec<Silo>,
    storage: Sled,
}

impl Site {
    pub async fn start(name: &str, dir: &Path, replication: ReplicationBuilder) -> Result<Self> {
        let storage = Sled::open(dir.join(name))?;
        let builder = replication.build()?.install(Silo::builder());
        let builder = builder.storage(Arc::new(storage.clone())).options(|it| it.lease = LEASE);
        let (network, mut silos) = (transport::InProcess::default(), Vec::new());
        for number in 1..=SILOS {
            let transport = network.at(&format!("{name}{number}"));
            silos.push(builder.clone().transport(transport).start().await?);
        }
        Ok(Self { silos, storage })
    }

    /// The first silo.
    pub fn silo(&self) -> &Silo {
        &self.silos[0]
    }

    /// The running silo on which a grain is active. Asking does not activate it.
    pub fn host_of(&self, grain: &GrainId) -> Option<&Silo> {
        self.silos.iter().find(|silo| silo.ending().is_none() && silo.hosts(grain))
    }

    pub async fn stop(self) {
        join_all(self.silos.iter().map(Silo::stop)).await;
        self.storage.close();
    }
}
