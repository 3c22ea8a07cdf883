use std::{
    io,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use grainery::{Call, Context, Fault, Filter, Grain, Next, RequestContext, Result};
use grainery_sim::{self as sim, Sim};
use tracing::Instrument;

use crate::support::*;

#[derive(Grain)]
#[grain(name = "hop", key = u64)]
struct Hop {
    ctx: Context<Self>,
}

#[grainery::methods]
impl Hop {
    /// The tenant that each grain down to number zero sees, before and after it waits.
    pub async fn tenants(&mut self) -> Result<Vec<Option<String>>> {
        let tenant = || RequestContext::current().get("tenant").map(str::to_owned);
        let mut seen = vec![tenant()];
        tokio::time::sleep(SECOND).await;
        tracing::info!(hop = self.ctx.key(), "in a turn");
        seen.push(tenant());
        if let Some(next) = self.ctx.key().checked_sub(1) {
            seen.extend(self.ctx.grain::<Hop>(next).tenants().await?);
        }
        Ok(seen)
    }
}

struct Named(&'static str, Log);

#[async_trait]
impl Filter for Named {
    async fn call(&self, call: &Call, next: Next<'_>) -> std::result::Result<(), Fault> {
        let Self(name, log) = self;
        let refuses = |when| RequestContext::current().get(when) == Some(name);
        log.add(format!("{name} before {}.{}", call.grain, call.method));
        if !refuses("before") {
            let outcome = next.run().await;
            log.add(format!("{name} saw {outcome}"));
        }
        if refuses("before") || refuses("after") { Err(Fault::Failed("no".into())) } else { Ok(()) }
    }
}

#[sim::test]
async fn filters_run_in_order_and_can_refuse(sim: Sim) -> Result<()> {
    let log = Log::default();
    let filters = |silo: grainery::SiloBuilder| {
        silo.filter(Named("outer", log.clone())).filter(Named("inner", log.clone()))
    };
    let cluster = builder(&sim, 1, &log).with(filters).start().await?;
    let near = cluster.on(cluster.silos()[0]).grain::<Counter>("c");
    for (round, counter) in [cluster.grain::<Counter>("c"), near].into_iter().enumerate() {
        let start = log.lines().len();
        counter.note("the method".into()).await?;
        let expected = [
            "outer before counter/c.note",
            "inner before counter/c.note",
            "the method",
            "inner saw ok",
            "outer saw ok",
        ];
        assert_eq!(log.lines()[start..], expected);

        let refused = |when| RequestContext::current().with(when, "inner").scope(counter.add(1));
        assert_eq!(refused("before").await, not_run(Fault::Failed("no".into())));
        assert_eq!(refused("after").await, maybe_ran(Fault::Failed("no".into())));
        assert_eq!(counter.get().await?, round as u64 + 1);
    }
    Ok(())
}

#[sim::test]
async fn the_request_context_follows_its_own_calls_only(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(3).grain::<Hop>().start().await?;
    let hop = cluster.on(cluster.silos()[0]).grain::<Hop>(5);
    let as_tenant =
        |name: &str| RequestContext::current().with("tenant", name).scope(hop.tenants());
    let (north, nobody, south) =
        tokio::try_join!(as_tenant("north"), hop.tenants(), as_tenant("south"))?;
    assert_eq!(north, vec![Some("north".to_owned()); 12]);
    assert_eq!(south, vec![Some("south".to_owned()); 12]);
    assert_eq!(nobody, vec![None; 12]);
    Ok(())
}

#[derive(Clone, Default)]
struct Output(Arc<Mutex<Vec<u8>>>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[sim::test(seeds = 2)]
async fn a_span_follows_its_calls_across_silos(sim: Sim) -> Result<()> {
    let output = Output::default();
    let writer = output.clone();
    let subscriber =
        tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::DEBUG);
    let _logging =
        tracing::subscriber::set_default(subscriber.with_writer(move || writer.clone()).finish());
    let cluster = sim.cluster().silos(2).grain::<Hop>().start().await?;
    let silos = cluster.silos();
    for (hop, silo) in [(2, silos[0]), (1, silos[1]), (0, silos[0])] {
        cluster.move_to(&cluster.grain::<Hop>(hop), silo).await?;
    }
    cluster
        .on(silos[0])
        .grain::<Hop>(2)
        .tenants()
        .instrument(tracing::info_span!("checkout"))
        .await?;

    let text = String::from_utf8(output.0.lock().unwrap().clone()).unwrap();
    let line = |words: [&str; 2]| {
        text.lines().find(|line| words.iter().all(|word| line.contains(word))).expect(&text)
    };
    let trace_id = |line: &str| line.split("trace_id=").nth(1).expect(line)[..16].to_owned();
    assert!(line(["in a turn", "hop=2"]).contains("checkout"));
    let sent = trace_id(line(["checkout", "calling"]));
    assert_eq!(trace_id(line(["in a turn", "hop=1"])), sent);
    assert_eq!(trace_id(line(["in a turn", "hop=0"])), sent);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn metrics_count_activations_calls_queues_and_storage(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 1).await?;
    let (silo, counter) = hosted(&cluster, "c").await?;
    counter.add(1).await?;
    let scrape = async { cluster.on(silo).metrics().encode() };
    let (.., page) = tokio::join!(biased; counter.work("w".into(), SECOND), counter.get(), counter.get(), scrape);
    for line in [
        "grainery_activations{grain=\"counter\"} 1",
        "grainery_calls_total{grain=\"counter\"} 3",
        "grainery_queued_calls{grain=\"counter\"} 2",
        "grainery_storage_read_seconds_count 1",
        "grainery_storage_commit_seconds_count 1",
    ] {
        assert!(page.lines().any(|own| own == line), "{line} is not in {page}");
    }
    drop(counter);
    sim.advance(HOUR).await;
    assert!(
        cluster.on(silo).metrics().encode().contains("grainery_calls_total{grain=\"counter\"} 5")
    );
    Ok(())
}
