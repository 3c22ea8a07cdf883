//! A site's credentials, from its secrets file and the environment.

use std::collections::BTreeMap;

use grainery::grpc::{Keyring, Keyrings};
use serde::Deserialize;

use super::Config;
use crate::cli::{Result, error::fail};

const HOW: &str = "`grainery init` writes a secrets file, or `openssl rand -hex 32` makes a secret";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SecretsFile {
    pub clients: Keyring,
    peers: BTreeMap<String, Keyring>,
    replication: Keyring,
    pub cluster: Keyring,
}

impl SecretsFile {
    pub(super) fn with_env(self) -> Self {
        let Self { clients, peers, replication, cluster } = self;
        let Keyrings { clients, peers, replication } =
            Keyrings { clients, peers, replication }.with_env();
        let cluster =
            cluster.with_env("GRAINERY_CLUSTER_SECRET", "GRAINERY_CLUSTER_ACCEPTED_SECRETS");
        Self { clients, peers, replication, cluster }
    }

    /// What the server checks callers against, if there is something for each kind of caller.
    pub fn keyrings(&self, config: &Config) -> Result<Keyrings> {
        let mut peers = self.peers.clone();
        // A site that is no longer a peer must not go on reading snapshots.
        peers.retain(|site, _| config.peers.contains_key(site));
        let (clients, replication) = (self.clients.clone(), self.replication.clone());
        let keyrings = Keyrings { clients, peers, replication };
        if keyrings.clients.secret.is_none() {
            fail!("there is no token for clients; set GRAINERY_TOKEN or `secrets_file`. {HOW}");
        }
        match config.peers.keys().find(|peer| keyrings.shared_with(peer).secret.is_none()) {
            Some(peer) => fail!(
                "there is no secret to share with site `{peer}`; set LATTICE_REPLICATION_SECRET \
                 at both sites, or add [peers.{peer}] to the `secrets_file`. {HOW}"
            ),
            None => Ok(keyrings),
        }
    }
}
