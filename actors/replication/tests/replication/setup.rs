//! Setting sites up, rightly and wrongly.

use std::sync::Arc;

use grainery_runtime::{Silo, storage::Memory};
use grainery_tree::Trees;

use crate::support::*;

fn site(name: &str) -> ReplicationBuilder {
    Replication::builder(Trees::new(name))
}

#[test]
fn a_bad_set_up_is_refused_with_its_cause() {
    let network = InProcess::default();
    let refusal = |builder: ReplicationBuilder| builder.build().err().unwrap().to_string();
    let cases = [
        (site(" "), "site id must not be blank"),
        (site("a").peer("b"), "needs a transport"),
        (site("a").peer("a").in_process(&network), "two sites have the id `a`"),
        (site("a").enrol(""), "tree name must not be blank"),
        (site("a").enrol(&"t".repeat(201)), "at most 200 bytes"),
        (site("a").enrol("orders\n"), r#"tree name "orders\n" must not hold control"#),
        (site("a").peer("b\r").in_process(&network), r#"site id "b\r" must not hold control"#),
        (site("a").enrol("sys-users"), "`sys-` trees stay on their site"),
        (site("a").options(|o| o.ship_batch_size = 0), "`ship_batch_size` must be from 1"),
        (site("a").options(|o| o.heartbeat_interval = Duration::ZERO), "`heartbeat_interval`"),
        (site("a").options(|o| o.keepalive = Duration::MAX), "`keepalive`"),
        (site("a").options(|o| o.adaptive_batch_decrease_factor = f64::NAN), "between 0 and 1"),
        (site("a").enrol_with(T, |o| o.ship_max_in_flight = 0), "for the tree `t`, the option"),
    ];
    for (builder, cause) in cases {
        let refusal = refusal(builder);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

async fn start(builder: ReplicationBuilder, seed: u64) -> Outcome<Silo> {
    let silo = Silo::builder().storage(Arc::new(Memory::default())).seed(seed);
    Ok(builder.enrol(T).build()?.install(silo).start().await?)
}

async fn problem(silo: &Silo) -> Outcome<Option<ReplicationError>> {
    Ok(Replicator::new(silo)?.status(T).await?.peers.remove(0).problem)
}

#[sim::test(seeds = 1)]
async fn sites_in_one_process_replicate_while_both_run(sim: Sim) -> Outcome {
    let network = InProcess::default();
    let a = start(site("a").peer("b").in_process(&network), 1).await?;
    let b = start(site("b").peer("a").in_process(&network), 2).await?;
    Tree::open(&a, T)?.put("key", "value").await?;
    Replicator::new(&a)?.sync(T).await?;
    assert_eq!(text(&Tree::open(&b, T)?, "key").await?.unwrap(), "value");

    b.kill();
    sim.advance(MINUTE).await;
    let down = ReplicationError::Unavailable("site `b` is not running".into());
    assert_eq!(problem(&a).await?, Some(down));
    assert!(Replicator::new(&b).is_err_and(|error| error.is_transient()));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn status_names_an_address_that_leads_to_the_wrong_site(sim: Sim) -> Outcome {
    let wrong = ReplicationError::WrongSite { expected: "b".into(), found: "c".into() };
    for (name, expected) in [("c", wrong), ("a", ReplicationError::DuplicateSite("a".into()))] {
        let network = InProcess::default();
        let other = start(site(name), 1).await?;
        network.serve("b", &other);
        let a = start(site("a").peer("b").transport(network), 2).await?;
        sim.advance(SECOND).await;
        assert_eq!(problem(&a).await?, Some(expected));
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn status_names_two_sites_that_push_under_one_id(sim: Sim) -> Outcome {
    let network = InProcess::default();
    let _b = start(site("b").peer("a").in_process(&network), 1).await?;
    let a = start(site("a").peer("b").in_process(&network), 2).await?;
    let twin = start(site("a").peer("b").transport(network), 3).await?;
    sim.advance(2 * MINUTE).await;
    for silo in [&a, &twin] {
        assert_eq!(problem(silo).await?, Some(ReplicationError::DuplicateSite("a".into())));
    }
    twin.kill();
    sim.advance(2 * MINUTE).await;
    assert_eq!(problem(&a).await?, None);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn status_names_a_merge_mode_that_differs_and_nothing_crosses(sim: Sim) -> Outcome {
    let sites = pair(&sim).trees(|site, trees| match site {
        "b" => trees.tree(T, small(Mode::OrSet)),
        _ => trees,
    });
    let sites = sites.start().await?;
    load(&sites.t("a"), 0..3).await?;
    sim.advance(SECOND).await;
    let mismatch = ReplicationError::ModeMismatch { sender: Mode::Lww, receiver: Mode::OrSet };
    assert_eq!(sites.peer("a", "b").await?.problem, Some(mismatch.clone()));
    assert_eq!(sites.seed("b", "a").await, Err(mismatch));
    assert!(sites.t("b").stats().await?.vector.is_empty());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn status_names_a_secret_that_the_peer_refuses(sim: Sim) -> Outcome {
    struct Locked;
    #[async_trait::async_trait]
    impl PushTransport for Locked {
        async fn push(&self, _: Push) -> Result<Ack> {
            Err(ReplicationError::Unauthenticated("it is not an accepted one".into()))
        }
    }
    let a = start(site("a").peer("b").push_transport(Locked), 1).await?;
    sim.advance(SECOND).await;
    assert!(problem(&a).await?.unwrap().to_string().contains("refused this site's secret"));
    assert!(!Replicator::new(&a)?.status(T).await?.is_converged());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_node_without_replication_refuses_everything_and_hints_nothing(sim: Sim) -> Outcome {
    let bare = sim.cluster().with(|silo| Trees::new("b").install(silo)).start().await?;
    let network = InProcess::default();
    network.serve("b", &bare.client());
    let request = SnapshotRequest::whole(Route::new(T, "a", "b"));
    assert_eq!(network.metadata(request).await, Err(ReplicationError::NotSetUp));
    assert!(Replicator::new(&bare.client()).is_err());

    let a = start(site("a").peer("b").transport(network), 1).await?;
    sim.advance(SECOND).await;
    let peer = Replicator::new(&a)?.status(T).await?.peers.remove(0);
    assert_eq!((peer.problem, peer.hints), (Some(ReplicationError::NotSetUp), Hints::NONE));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn the_choice_of_policy_does_not_depend_on_the_order_of_set_up(sim: Sim) -> Outcome {
    type Step = fn(ReplicationBuilder, ScriptedPolicy) -> ReplicationBuilder;
    let cases: [(Step, bool); 4] = [
        (|builder, _| builder, false),
        (|builder, custom| builder.flow_policy(custom), true),
        (|builder, custom| builder.flow_policy(custom).saturation_policy(), false),
        (|builder, custom| builder.saturation_policy().flow_policy(custom), false),
    ];
    for (step, custom_wins) in cases {
        let (network, custom) = (InProcess::default(), ScriptedPolicy::default());
        let _b = start(step(site("b"), custom.clone()).peer("a").in_process(&network), 1).await?;
        let _a = start(site("a").peer("b").in_process(&network), 2).await?;
        sim.advance(SECOND).await;
        assert_eq!(!custom.take_asked().is_empty(), custom_wins);
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_trees_own_options_go_on_top_of_the_sites_whatever_the_order(sim: Sim) -> Outcome {
    let builder = site("a").peer("b").in_process(&InProcess::default());
    let builder = builder.enrol_with("own", |options| options.ship_batch_size = 7);
    let tune = |options: &mut ReplicationOptions| {
        (options.ship_batch_size, options.ship_max_in_flight) = (50, 3);
    };
    let a = start(builder.options(tune), 1).await?;
    sim.advance(SECOND).await;
    for (tree, expected) in [("own", (7, 3)), (T, (50, 3))] {
        let peer = Replicator::new(&a)?.status(tree).await?.peers.remove(0);
        assert_eq!((peer.batch_size, peer.window), expected);
    }
    Ok(())
}
