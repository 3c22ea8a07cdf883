//! The runtime on real threads, where the simulator's single thread cannot look.

use std::{
    sync::{Arc, OnceLock},
    thread,
};

use futures::future::try_join_all;
use grainery::{
    Context, Grain, Placement, Result, Silo, StartError, storage::Memory, transport::InProcess,
};

use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_callers_deactivations_and_restarts_lose_and_repeat_nothing() {
    const CALLS: u64 = 400;
    let network = InProcess::default();
    let builder = Silo::builder()
        .storage(Arc::new(Memory::default()))
        .service(Log::default())
        .options(|options| (options.max_activations, options.sweep_interval) = (2, SECOND / 200))
        .grain_with::<Counter>(|options| options.placement = Placement::Random);
    let start =
        async |name: &str| builder.clone().transport(network.at(name)).start().await.unwrap();
    let silos = [start("a").await, start("b").await];

    let callers = (0..16).map(|caller: u64| {
        let client = silos[caller as usize % 2].client();
        tokio::spawn(async move {
            let mut seen = Vec::new();
            for call in caller..caller + CALLS {
                let counter = client.grain::<Counter>((call % 4).to_string());
                let total = if call % 7 == 0 {
                    counter.add_and_leave().await
                } else {
                    counter.add(1).await
                };
                seen.push((call % 4, total.unwrap()));
            }
            seen
        })
    });
    let callers = try_join_all(callers.collect::<Vec<_>>());
    let come_and_go = async {
        for _ in 0..10 {
            let visitor = start("visitor").await;
            visitor.grain::<Counter>("0").get().await.unwrap();
            visitor.stop().await;
        }
    };
    let mut seen = tokio::join!(callers, come_and_go).0.unwrap().concat();
    seen.sort_unstable();
    assert!(
        seen.into_iter().eq((0..4).flat_map(|key| (1..=4 * CALLS).map(move |total| (key, total))))
    );
}

#[derive(Grain)]
#[grain(name = "whereabouts", key = ())]
struct Whereabouts {
    ctx: Context<Self>,
}

#[grainery::methods]
impl Whereabouts {
    pub fn inline(&self) -> String {
        format!("{:?}", thread::current().id())
    }

    #[offload]
    pub fn offloaded(&self) -> String {
        self.inline()
    }

    pub fn uuid(&self) -> uuid::Uuid {
        self.ctx.uuid()
    }
}

async fn lone_silo(seed: u64, inline: bool) -> Silo {
    let builder = Silo::builder().storage(Arc::new(Memory::default())).seed(seed);
    builder.grain_with::<Whereabouts>(|options| options.inline = inline).start().await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_method_or_a_grain_can_keep_off_its_callers_thread() -> Result<()> {
    let here = format!("{:?}", thread::current().id());
    let (usual, opted_out) = (lone_silo(1, true).await, lone_silo(2, false).await);
    assert_eq!(usual.grain::<Whereabouts>(()).inline().await?, here);
    assert_ne!(usual.grain::<Whereabouts>(()).offloaded().await?, here);
    assert_ne!(opted_out.grain::<Whereabouts>(()).inline().await?, here);
    Ok(())
}

#[tokio::test]
async fn ids_follow_the_seed() -> Result<()> {
    let first_id = async |seed| lone_silo(seed, true).await.grain::<Whereabouts>(()).uuid().await;
    assert_eq!(first_id(1).await?, first_id(1).await?);
    assert_ne!(first_id(1).await?, first_id(2).await?);
    Ok(())
}

#[tokio::test]
async fn an_ended_silo_lets_go_of_its_storage_although_references_remain() {
    let storage = Arc::new(Memory::default());
    let builder = Silo::builder().storage(storage.clone()).service(Log::default());
    let silo = builder.grain::<Counter>().start().await.unwrap();
    let counter = silo.grain::<Counter>("c");
    counter.add(1).await.unwrap();
    drop(silo);
    assert_eq!(counter.get().await, not_run(grainery::Fault::Stopped));
    assert_eq!(Arc::strong_count(&storage), 1);
}

#[derive(Grain)]
#[grain(name = "saboteur", key = ())]
struct Saboteur {
    #[inject]
    _held: Arc<()>,
    #[inject]
    silo: Arc<OnceLock<Silo>>,
}

#[grainery::methods]
impl Saboteur {
    pub fn kill_own_silo(&mut self) {
        self.silo.get().inspect(|silo| silo.kill());
    }
}

#[tokio::test]
async fn a_grain_is_dropped_although_its_silo_ended_in_mid_turn() {
    let (held, silo) = (Arc::new(()), Arc::new(OnceLock::<Silo>::new()));
    let builder = Silo::builder().storage(Arc::new(Memory::default())).grain::<Saboteur>();
    let started = builder.service(held.clone()).service(silo.clone()).start().await.unwrap();
    let saboteur = started.grain::<Saboteur>(());
    saboteur.location().await.unwrap();
    silo.set(started).unwrap();
    saboteur.kill_own_silo().await.unwrap();
    assert_eq!(Arc::strong_count(&held), 1);
}

#[tokio::test]
async fn a_bad_set_up_is_refused() {
    assert!(matches!(Silo::builder().start().await, Err(StartError::NoStorage)));
    let builder = Silo::builder().storage(Arc::new(Memory::default()));
    let spinning = builder.options(|options| options.lease = std::time::Duration::ZERO);
    assert!(matches!(spinning.start().await, Err(StartError::ZeroPeriod("lease"))));
}
