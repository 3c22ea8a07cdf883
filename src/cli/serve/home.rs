//! Where a silo lives: alone in a directory, or in a cluster on PostgreSQL.

use std::sync::Arc;

use grainery::{
    SiloBuilder,
    grpc::{Keyring, SecretString},
    postgres::Postgres,
    storage::{Batch, ETag, Sled, Storage, StorageError},
    tcp::{Security, Tcp, Tls},
};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use crate::cli::{
    Result,
    config::{Cluster, Config, SecretsFile},
    error::{Attempt, fail},
    init::new_secret,
    input::variable,
};

const DEED_KEY: &[u8] = b"$site";
const DEED_FORMAT: u32 = 1;

pub enum Home {
    Directory(Sled),
    Database(Postgres),
}

/// Written by the first silo to use a store, and never changed.
#[derive(Serialize, Deserialize)]
struct Deed {
    format: u32,
    #[serde(default)]
    site: String,
    /// Lets silos trust each other with nothing to set up. Whoever can read it has the data anyway.
    #[serde(default)]
    cluster_secret: String,
}

impl Home {
    pub async fn open(config: &Config) -> Result<Self> {
        let Some(Cluster { postgres, name, .. }) = &config.cluster else {
            let directory = config.locate(&config.data_dir.clone().unwrap_or_default());
            return Sled::open(directory).map(Self::Directory).cannot("open `data_dir`");
        };
        let url = variable("GRAINERY_POSTGRES").map_or(postgres.clone(), SecretString::from);
        let database =
            Postgres::connect(url.expose_secret(), name.as_ref().unwrap_or(&config.site));
        database.await.map(Self::Database).cannot("use the cluster's database")
    }

    /// Gives a silo its storage, and in a cluster its way to the other silos.
    pub async fn settle(
        &self,
        silo: SiloBuilder,
        config: &Config,
        secrets: &SecretsFile,
    ) -> Result<SiloBuilder> {
        let storage: Arc<dyn Storage> = match self {
            Self::Directory(sled) => Arc::new(sled.clone()),
            Self::Database(postgres) => Arc::new(postgres.clone()),
        };
        let deed = Deed::claim(&*storage, &config.site).await?;
        let silo = silo.storage(storage);
        let Some(cluster) = &config.cluster else { return Ok(silo) };
        let Keyring { secret, accepted } = secrets.cluster.clone();
        let secret = secret.unwrap_or(SecretString::from(deed.cluster_secret));
        let mut tcp = Tcp::new(secret, security(config)?).listen(cluster.silo_listen);
        if let Some(address) = &cluster.silo_advertise {
            tcp = tcp.advertise(address);
        }
        Ok(silo.transport(Arc::new(accepted.into_iter().fold(tcp, Tcp::also_accept))))
    }

    pub fn close(&self) {
        if let Self::Directory(sled) = self {
            sled.close();
        }
    }
}

impl Deed {
    async fn claim(storage: &dyn Storage, site: &str) -> Result<Self> {
        let ours = Self { format: DEED_FORMAT, site: site.into(), cluster_secret: new_secret() };
        let mut batch = Batch::new(ETag(0));
        batch
            .check(DEED_KEY, None)
            .put(DEED_KEY, serde_json::to_vec(&ours).cannot("name the site")?);
        match storage.commit(batch).await {
            Err(StorageError::Conflict(_)) => {}
            committed => return Ok(committed.map(|()| ours)?),
        }
        let stored = storage.read(DEED_KEY).await?.map(|row| row.value).unwrap_or_default();
        let damaged = |_| StorageError::Corrupt("the site's own row cannot be read".into());
        let deed: Self = serde_json::from_slice(&stored).map_err(damaged)?;
        if deed.format > DEED_FORMAT {
            let what = "the site's own row".into();
            return Err(
                StorageError::NewerFormat { what, found: deed.format, known: DEED_FORMAT }.into()
            );
        } else if deed.site != site {
            fail!(
                "the data there belongs to site `{}`, not `{site}`; a new site starts with an \
                 empty `data_dir`, or a cluster `name` of its own, and seeds itself from a peer",
                deed.site
            );
        }
        Ok(deed)
    }
}

fn security(config: &Config) -> Result<Security> {
    let Some(identity) = config.identity()? else { return Ok(Security::Plaintext) };
    let Some(authority) = config.authority()? else {
        fail!("silos check each other's certificates, so [cluster] needs `authority` in [tls]");
    };
    let tls = Tls::trusting(authority.as_bytes())
        .and_then(|tls| tls.identity(identity.certificate.as_bytes(), identity.key.as_bytes()));
    tls.map(Security::Tls).cannot("set up TLS between silos")
}
