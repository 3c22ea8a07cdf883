//! Sites made of child processes.

use std::{path::PathBuf, time::Duration};

use futures::future::join_all;
use grainery::{Silo, grpc::Connection, transport::NodeId};
use tokio::time::{Instant, sleep};

use super::{
    certificates::Authority,
    child::Child,
    database::Database,
    plan::{Home, Plan, TOKEN},
};

pub struct Site {
    silos: Vec<(Child, String)>,
    pub plan: Plan,
    pub home: Home,
}

impl Site {
    /// One process on sled.
    pub async fn on_disk(plan: Plan, directory: PathBuf) -> Self {
        Self::start(plan, Home::Directory(directory), 1).await
    }

    /// Three processes, and a client in this one that answers at the site's address.
    pub async fn on_postgres(plan: Plan, database: &Database) -> (Self, Silo) {
        let authority = Authority::new();
        let (url, identity) = (database.url(), authority.issue("127.0.0.1"));
        let home = Home::Cluster { url, authority: authority.pem(), identity };
        let site = Self::start(plan, home, 3).await;
        let client = site.plan.builder(&site.home, false).await.connect().await.unwrap();
        _ = site.plan.serve(&client).await;
        (site, client)
    }

    async fn start(plan: Plan, home: Home, silos: usize) -> Self {
        Self { silos: join_all((0..silos).map(|_| launch(&plan, &home))).await, plan, home }
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(&format!("http://{}", self.plan.address), TOKEN, None).await.unwrap()
    }

    pub fn silo_at(&self, node: &NodeId) -> usize {
        self.silos.iter().position(|(_, address)| *address == *node.address).unwrap()
    }

    pub fn silo(&mut self, index: usize) -> &mut Child {
        &mut self.silos[index].0
    }

    pub async fn stop(&mut self, index: usize) {
        self.silo(index).signal("TERM");
        assert_eq!(self.silo(index).heard().await.unwrap(), "Stopped");
    }

    pub async fn restart(&mut self, index: usize) {
        self.silo(index).kill();
        self.silos[index] = launch(&self.plan, &self.home).await;
    }
}

async fn launch(plan: &Plan, home: &Home) -> (Child, String) {
    let mut child = Child::start(&serde_json::to_string(&(plan, home)).unwrap());
    let address = child.heard().await.expect("the silo did not start");
    (child, address)
}

/// Says how long it took.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) -> Duration {
    let started = Instant::now();
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(120), wait).await;
    waited.unwrap_or_else(|_| panic!("gave up waiting for {what}"));
    started.elapsed()
}
