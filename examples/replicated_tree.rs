//! Two sites in one process. Both take writes, and each ends up with all of them.

use std::{error::Error, path::Path, sync::Arc};

use futures::TryStreamExt;
use grainery::{
    Silo,
    replication::{InProcess, Replication, Replicator},
    storage::Sled,
    tree::{KeyRange, Tree, Trees, Write},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

async fn start(site: &str, peer: &str, network: &InProcess, dir: &Path) -> Result<Silo> {
    let replication =
        Replication::builder(Trees::new(site)).peer(peer).enrol("cities").in_process(network);
    let silo = Silo::builder().storage(Arc::new(Sled::open(dir.join(site))?));
    Ok(replication.build()?.install(silo).start().await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let (network, dir) = (InProcess::default(), tempfile::tempdir()?);
    let east = start("east", "west", &network, dir.path()).await?;
    let west = start("west", "east", &network, dir.path()).await?;
    let (eastern, western) = (Tree::open(&east, "cities")?, Tree::open(&west, "cities")?);

    // A write returns once it is on its own site's disk. `sync` also waits for the peers' disks.
    eastern.put_many([("Japan/Edo", "1,000,000"), ("Japan/Osaka", "2,750,000")]).await?;
    Replicator::new(&east)?.sync("cities").await?;

    // No reader on either site sees one of these changes without the other.
    western.atomic([Write::delete("Japan/Edo"), Write::put("Japan/Tokyo", "14,000,000")]).await?;
    Replicator::new(&west)?.sync("cities").await?;

    let mut japan = eastern.scan(KeyRange::prefix("Japan/"));
    while let Some(city) = japan.try_next().await? {
        let people = city.value.bytes().ok_or("this tree holds no counters")?;
        println!("{} has {} people", city.key.escape_ascii(), people.escape_ascii());
    }
    assert_eq!(eastern.get("Japan/Edo").await?, None);

    tokio::join!(east.stop(), west.stop());
    Ok(())
}
