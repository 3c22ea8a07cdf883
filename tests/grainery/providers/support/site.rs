//! A cluster of child processes on a database of its own.

use std::{process, sync::Arc, time::Duration};

use grainery::{
    Silo, SiloBuilder,
    postgres::Postgres,
    tcp::{Security, Tcp, Tls},
    transport::NodeId,
};
use serde::{Deserialize, Serialize};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep},
};

use super::{
    SECRET,
    certificates::Authority,
    child::{self, Child},
    database::Database,
};

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    url: String,
    authority: String,
    identity: (String, String),
}

impl Plan {
    /// A silo's builder, or with `listen` off, a client's.
    pub async fn builder(&self, listen: bool) -> SiloBuilder {
        let (certificate, key) = &self.identity;
        let tls = Tls::trusting(self.authority.as_bytes()).unwrap();
        let tls = tls.identity(certificate.as_bytes(), key.as_bytes()).unwrap();
        let tcp = Tcp::new(SECRET, Security::Tls(tls));
        let tcp = if listen { tcp.listen("127.0.0.1:0".parse().unwrap()) } else { tcp };
        let storage = Postgres::connect(&self.url, &self.name).await.unwrap();
        Silo::builder().storage(Arc::new(storage)).transport(Arc::new(tcp))
    }
}

/// In a child, runs a silo and exits when it ends.
pub async fn serve_if_child(install: impl AsyncFnOnce(SiloBuilder, &Plan) -> SiloBuilder) {
    let Some(plan) = child::part() else { return };
    tracing_subscriber::fmt()
        .with_env_filter(tracing_subscriber::EnvFilter::from_default_env())
        .with_writer(std::io::stderr)
        .init();
    let plan: Plan = serde_json::from_str(&plan).unwrap();
    let mut terminate = signal(SignalKind::terminate()).unwrap();
    let silo = install(plan.builder(true).await, &plan).await.start().await.unwrap();
    child::say(silo.id());
    tokio::select! {
        biased;
        _ = terminate.recv() => silo.stop().await,
        _ = silo.ended() => {}
    }
    child::say(format_args!("{:?}", silo.ended().await));
    process::exit(0);
}

pub struct Site {
    silos: Vec<(Child, String)>,
    plan: Plan,
    pub database: Database,
}

impl Site {
    pub async fn start(name: &str, silos: usize) -> Self {
        let (database, authority) = (Database::start(), Authority::new());
        let (url, identity) = (database.url(), authority.issue("127.0.0.1"));
        let plan = Plan { name: name.into(), url, authority: authority.pem(), identity };
        let silos = futures::future::join_all((0..silos).map(|_| launch(&plan))).await;
        Self { silos, plan, database }
    }

    pub async fn client(&self, install: impl FnOnce(SiloBuilder) -> SiloBuilder) -> Silo {
        install(self.plan.builder(false).await).connect().await.unwrap()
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
        self.silos[index] = launch(&self.plan).await;
    }
}

async fn launch(plan: &Plan) -> (Child, String) {
    let mut child = Child::start(&serde_json::to_string(plan).unwrap());
    let address = child.heard().await.expect("the silo did not start");
    (child, address)
}

/// Says how long it took.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) -> Duration {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < Duration::from_secs(90), "gave up waiting for {what}");
        sleep(Duration::from_millis(10)).await;
    }
    started.elapsed()
}
