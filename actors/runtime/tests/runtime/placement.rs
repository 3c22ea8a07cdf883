use std::{collections::BTreeSet, sync::Arc};

use futures::future::try_join_all;
use grainery::{
    Candidate, Context, Grain, GrainId, GrainOptions, Placement, PlacementStrategy, Result,
};
use grainery_sim::{self as sim, Cluster, Sim};

use crate::support::*;

/// Activates 60 grains through the first silo, and counts them by silo.
async fn spread(sim: &Sim, placement: Placement) -> Result<(Cluster, Vec<usize>)> {
    let cluster = builder(sim, 3, &Log::default())
        .grain_with::<Counter>(|options| options.placement = placement);
    let cluster = cluster.start().await?;
    sim.settle().await;
    for n in 0..60 {
        cluster.on(cluster.silos()[0]).grain::<Counter>(n.to_string()).get().await?;
    }
    let hosted_by = |silo| {
        cluster.active().iter().filter(|grain| cluster.silo_of(*grain) == Some(silo)).count()
    };
    let counts = cluster.silos().into_iter().map(hosted_by).collect();
    Ok((cluster, counts))
}

#[sim::test]
async fn by_hash_a_grain_returns_to_its_silo_and_at_random_it_does_not(sim: Sim) -> Result<()> {
    let by_hash = sim.seed().is_multiple_of(2);
    let (cluster, counts) =
        spread(&sim, if by_hash { Placement::Hash } else { Placement::Random }).await?;
    assert!(counts.iter().all(|count| *count >= 5), "{counts:?}");
    let (counter, mut seen) = (cluster.grain::<Counter>("0"), BTreeSet::new());
    for _ in 0..30 {
        seen.insert(counter.location().await?);
        counter.deactivate().await?;
        // Long enough for the caller to forget the way.
        cluster.restart_all().await?;
    }
    let addresses: BTreeSet<_> = seen.into_iter().map(|silo| silo.address).collect();
    assert_eq!(addresses.len(), if by_hash { 1 } else { 3 });
    Ok(())
}

#[sim::test]
async fn prefer_local_stays_with_the_first_caller(sim: Sim) -> Result<()> {
    let (cluster, counts) = spread(&sim, Placement::PreferLocal).await?;
    assert_eq!(counts, [60, 0, 0]);
    let silos = cluster.silos();
    assert_eq!(
        cluster.on(silos[1]).grain::<Counter>("7").location().await?,
        cluster.on(silos[0]).id()
    );
    Ok(())
}

#[sim::test]
async fn least_loaded_evens_the_silos_out(sim: Sim) -> Result<()> {
    let (cluster, counts) = spread(&sim, Placement::LeastLoaded).await?;
    assert_eq!(counts, [20, 20, 20]);
    let fresh = cluster.add_silo().await?;
    sim.advance(10 * SECOND).await;
    let counter = cluster.on(cluster.silos()[1]).grain::<Counter>("new");
    assert_eq!(counter.location().await?, cluster.on(fresh).id());
    Ok(())
}

#[derive(Debug)]
struct LastAddress;

impl PlacementStrategy for LastAddress {
    fn choose<'a>(&self, _: &GrainId, candidates: &'a [Candidate]) -> Option<&'a Candidate> {
        candidates.iter().max_by_key(|silo| &silo.id.address)
    }
}

#[sim::test]
async fn a_strategy_of_ones_own_decides(sim: Sim) -> Result<()> {
    assert_eq!(spread(&sim, Placement::Custom(Arc::new(LastAddress))).await?.1, [0, 0, 60]);
    Ok(())
}

#[derive(Debug)]
struct Panics;

impl PlacementStrategy for Panics {
    fn choose<'a>(&self, _: &GrainId, _: &'a [Candidate]) -> Option<&'a Candidate> {
        panic!("the strategy panics on purpose")
    }
}

#[sim::test(seeds = 1)]
async fn a_grain_whose_strategy_panics_is_placed_by_hash(sim: Sim) -> Result<()> {
    sim.allow_panics();
    let (_, counts) = spread(&sim, Placement::Custom(Arc::new(Panics))).await?;
    assert_eq!(counts, spread(&sim, Placement::Hash).await?.1);
    Ok(())
}

#[derive(Grain)]
#[grain(name = "hasher", key = (), options = Self::three_per_silo)]
struct Hasher {
    ctx: Context<Self>,
    tag: Option<u64>,
}

#[grainery::methods]
impl Hasher {
    fn three_per_silo(options: &mut GrainOptions) {
        options.placement = Placement::StatelessWorker(3);
    }

    /// Which silo and which activation did the work.
    pub async fn work(&mut self) -> (Arc<str>, u64) {
        tokio::time::sleep(SECOND).await;
        (self.ctx.client().id().address, *self.tag.get_or_insert_with(|| self.ctx.random()))
    }
}

#[sim::test]
async fn stateless_workers_multiply_on_each_callers_silo(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(2).grain::<Hasher>().start().await?;
    for silo in cluster.silos() {
        let (hasher, began) = (cluster.on(silo).grain::<Hasher>(()), sim.elapsed());
        assert_eq!(hasher.work().await?, hasher.work().await?, "one is enough for one caller");
        let workers: BTreeSet<_> =
            try_join_all((0..9).map(|_| hasher.work())).await?.into_iter().collect();
        assert!(workers.iter().all(|(address, _)| *address == cluster.on(silo).id().address));
        assert_eq!((workers.len(), (sim.elapsed() - began).as_secs()), (3, 5));
    }
    cluster.grain::<Hasher>(()).work().await.map(drop)
}

#[sim::test]
async fn a_grain_goes_only_to_silos_that_host_its_type(sim: Sim) -> Result<()> {
    let log = Log::default();
    let first = std::sync::OnceLock::new();
    let only_on_the_first = move |silo: grainery::SiloBuilder, node: &sim::Node| match !node
        .is_client()
        && *first.get_or_init(|| node.silo()) == node.silo()
    {
        true => silo.grain::<Counter>(),
        false => silo,
    };
    let cluster = sim.cluster().silos(3).service(log).each_node(only_on_the_first).start().await?;
    let mut hosts = BTreeSet::new();
    for (n, silo) in cluster.silos().repeat(5).into_iter().enumerate() {
        hosts.insert(cluster.on(silo).grain::<Counter>(n.to_string()).location().await?);
    }
    assert_eq!(hosts.len(), 1);
    Ok(())
}
