use std::collections::BTreeMap;

use grainery::{
    Context, Error, Fault, Grain, OldState, Persistent, Result, Schedule, SiloBuilder,
    storage::{Batch, ETag, StorageError},
};
use grainery_sim::{self as sim, Cluster, Point, Sim};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Default, Serialize, Deserialize)]
struct First {
    name: String,
}

#[derive(Grain)]
#[grain(name = "profile", key = String)]
struct Profile {
    ctx: Context<Self>,
    details: Persistent<First>,
    #[state(name = "history", provider = "archive")]
    old_names: Persistent<Vec<String>>,
}

#[grainery::methods]
impl Profile {
    pub async fn rename(&mut self, name: String) -> Result<()> {
        let old = self.details.update(|details| std::mem::replace(&mut details.name, name)).await?;
        self.old_names.update(|names| names.push(old)).await
    }

    pub fn describe(&self) -> String {
        format!("{} {:?} {}", self.details.name, *self.old_names, self.details.exists())
    }

    pub async fn erase(&mut self) -> Result<()> {
        self.details.clear().await
    }

    /// Each of these changes the name and hides the write's failure.
    pub async fn rename_quietly(&mut self, from: String) -> Result<()> {
        match from.as_str() {
            "call" => self.swallow().await?,
            "timer" => drop(self.ctx.timer(Schedule::once(SECOND), Self::swallow)),
            _ => self.ctx.remind("swallow", Schedule::once(SECOND)).await?,
        }
        Ok(())
    }

    #[reminder]
    async fn swallow(&mut self) -> Result<()> {
        self.details.name = "unsaved".into();
        let _ = tokio::time::timeout(SECOND, self.details.save()).await;
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Wider {
    #[serde(default)]
    visits: u64,
    name: String,
}

#[derive(Grain)]
#[grain(name = "profile", key = String)]
struct WiderProfile {
    details: Persistent<Wider>,
}

#[grainery::methods]
impl WiderProfile {
    pub fn describe(&self) -> String {
        format!("{} {}", self.details.name, self.details.visits)
    }
}

#[derive(Grain)]
#[grain(name = "profile", key = String)]
struct SecondProfile {
    #[state(name = "details", version = 2, migrate = split_name)]
    names: Persistent<Vec<String>>,
}

fn split_name(old: OldState) -> Result<Vec<String>> {
    assert_eq!(old.version(), 1);
    Ok(old.decode::<First>()?.name.split(' ').map(str::to_owned).collect())
}

#[grainery::methods]
impl SecondProfile {
    pub async fn describe(&mut self) -> Result<String> {
        self.names.save().await?;
        Ok(self.names.join("+"))
    }
}

async fn profiles(sim: &Sim) -> Result<Cluster> {
    sim.cluster().silos(2).named_storage("archive").grain::<Profile>().start().await
}

async fn rows(cluster: &Cluster) -> BTreeMap<bytes::Bytes, bytes::Bytes> {
    let rows = cluster.storage().scan(b"$s/", b"$s0", 100).await.unwrap();
    rows.into_iter().map(|(key, row)| (key, row.value)).collect()
}

/// Stops the cluster, and starts another release on a copy of its state.
async fn upgrade(
    sim: &Sim,
    old: &Cluster,
    release: fn(SiloBuilder) -> SiloBuilder,
) -> Result<Cluster> {
    old.stop_all().await;
    let name = format!("after-{}", old.name());
    let new = sim.cluster().name(&name).named_storage("archive").with(release).start().await?;
    let mut batch = Batch::new(ETag(1));
    rows(old).await.into_iter().for_each(|(key, value)| _ = batch.put(key, value));
    new.storage().commit(batch).await?;
    Ok(new)
}

#[sim::test]
async fn named_states_live_on_their_own_providers(sim: Sim) -> Result<()> {
    let cluster = profiles(&sim).await?;
    let profile = cluster.grain::<Profile>("p");
    assert_eq!(profile.describe().await?, " [] false");
    profile.rename("one".into()).await?;
    profile.rename("two".into()).await?;
    cluster.restart_all().await?;
    assert_eq!(profile.describe().await?, r#"two ["", "one"] true"#);
    assert!(rows(&cluster).await.into_keys().eq(["$s/profile/p/details"]));
    profile.erase().await?;
    profile.deactivate().await?;
    assert_eq!(profile.describe().await?, r#" ["", "one"] false"#);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_field_can_be_added_an_old_value_migrated_and_a_newer_one_is_refused(
    sim: Sim,
) -> Result<()> {
    let describe = async |cluster: &Cluster| cluster.grain::<Profile>("p").describe().await;
    let first = profiles(&sim).await?;
    first.grain::<Profile>("p").rename("north wind".into()).await?;
    let wider = upgrade(&sim, &first, SiloBuilder::grain::<WiderProfile>).await?;
    assert_eq!(describe(&wider).await?, "north wind 0");
    let second = upgrade(&sim, &wider, SiloBuilder::grain::<SecondProfile>).await?;
    assert_eq!(describe(&second).await?, "north+wind");
    second.deactivate_all().await;
    assert_eq!(describe(&second).await?, "north+wind");
    let rolled_back = upgrade(&sim, &second, SiloBuilder::grain::<Profile>).await?;
    let error = describe(&rolled_back).await.unwrap_err().to_string();
    assert!(error.contains("`details` of profile/p has format version 2"), "{error}");
    Ok(())
}

#[sim::test(seeds = 2)]
async fn state_that_cannot_be_decoded_is_never_overwritten(sim: Sim) -> Result<()> {
    let cluster = profiles(&sim).await?;
    for damaged in [&b""[..], b"\x01\xc1", b"\x01\x82\xa7version\x01\xa5value\xc4\x01\x07", b"\x09"]
    {
        let mut batch = Batch::new(ETag(1));
        batch.put("$s/profile/p/details", damaged);
        cluster.storage().commit(batch).await?;
        let result = cluster.grain::<Profile>("p").rename("new".into()).await;
        assert!(matches!(&result, Err(Error::NotRun(Fault::Activation(_)))), "{result:?}");
        assert!(rows(&cluster).await.into_values().eq([damaged]));
    }
    Ok(())
}

#[sim::test]
async fn after_a_failed_or_unacknowledged_write_the_grain_reloads_and_writes_again(
    sim: Sim,
) -> Result<()> {
    let (cluster, log) = counters(&sim, 2).await?;
    let counter = cluster.grain::<Counter>("c");
    counter.add(1).await?;
    cluster.disk().fail_next_write();
    assert!(matches!(counter.add(10).await, Err(Error::MaybeRan(Fault::Storage(_)))));
    assert_eq!(counter.get().await?, 1);
    cluster.disk().lose_next_reply();
    assert!(matches!(counter.add(100).await, Err(Error::MaybeRan(Fault::Storage(_)))));
    assert_eq!(counter.add(1000).await?, 1101);
    assert!(log.lines().is_empty(), "a discarded activation runs no hook");
    Ok(())
}

#[sim::test]
async fn an_unsaved_change_is_never_served_even_if_the_grain_hides_the_failure(
    sim: Sim,
) -> Result<()> {
    let cluster = profiles(&sim).await?;
    for (from, stalls) in
        ["call", "timer", "reminder"].into_iter().flat_map(|from| [(from, false), (from, true)])
    {
        let profile = cluster.grain::<Profile>(format!("{from} {stalls}"));
        profile.rename("saved".into()).await?;
        let disk = cluster.disk().under("$s/");
        if stalls {
            _ = disk.stall()
        } else {
            _ = disk.fail_writes(1.0)
        }
        profile.rename_quietly(from.into()).await?;
        sim.advance(5 * SECOND).await;
        assert_eq!(profile.describe().await?, r#"saved [""] true"#, "from a {from}");
        assert!(cluster.activations(&profile) > 1);
        cluster.disk().heal();
    }
    Ok(())
}

#[sim::test(seeds = 16)]
async fn of_two_activations_the_stale_one_cannot_write(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 2).await?;
    let (silo, first) = hosted(&cluster, "c").await?;
    let other = others(&cluster, silo)[0];
    cluster.duplicate(&first, other).await?;
    let second = cluster.on(other).grain::<Counter>("c");
    assert_eq!(first.add(1).await?, 1);
    assert!(matches!(
        second.add(10).await,
        Err(Error::MaybeRan(Fault::Storage(StorageError::Conflict(_))))
    ));
    assert_eq!((second.add(100).await?, cluster.silos_of(&first)), (101, vec![silo]));
    Ok(())
}

#[sim::test(seeds = 16)]
async fn a_write_from_a_silo_that_was_declared_dead_meanwhile_fails(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    let (silo, stale) = hosted(&cluster, "c").await?;
    let hold = cluster.hold(&stale, Point::BeforeWrite);
    let (stale_write, fresh) = tokio::join!(stale.add(10), async {
        hold.reached().await;
        cluster.pause(silo);
        sim.advance(MINUTE).await;
        let fresh = cluster.grain::<Counter>("c").add(1).await;
        hold.release();
        cluster.resume(silo);
        fresh
    });
    sim.advance(MINUTE).await;
    assert!(stale_write.is_err());
    assert_eq!((fresh?, cluster.grain::<Counter>("c").add(0).await?), (1, 1));
    Ok(())
}
