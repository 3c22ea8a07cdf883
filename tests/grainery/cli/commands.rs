use std::{
    ffi::OsStr,
    io::{BufRead, BufReader},
    os::unix::ffi::OsStrExt,
    process::Stdio,
};

use grainery::storage::{Sled, Storage};

use super::support::{eventually, grainery, records, sites};
use crate::providers::support::put;

#[test]
fn values_come_back_exactly_as_they_were_stored() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    a.run(["put", "cities", "Japan/Tōkyō", "-5"]).ok();
    assert_eq!(a.run(["get", "cities", "Japan/Tōkyō"]).ok(), "-5");

    let (key, value) = (OsStr::from_bytes(b"\xff key"), b"\x00\xfe\r\n".repeat(100_000));
    a.run(["put", "cities"]).arg(key).arg("-").input(&value).ok();
    assert_eq!(a.run(["get", "cities"]).arg(key).exits(0).bytes, value);
    a.run(["put", "cities", "k", "-"]).input(vec![0; (4 << 20) + 1]).fails(&["limit of 4 MiB"]);

    a.run(["del", "cities", "Japan/Tōkyō"]).ok();
    let missing = a.run(["get", "cities", "Japan/Tōkyō"]).exits(1);
    assert!(missing.out.is_empty() && missing.err.contains("not found"), "{missing:?}");
}

#[test]
fn a_value_with_a_time_to_live_expires() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    a.run(["put", "cities", "long", "v", "--ttl", "7d"]).ok();
    a.run(["put", "cities", "short", "v", "--ttl", "50ms"]).ok();
    eventually("it expired", || a.run(["get", "cities", "short"]).finish().code == Some(1));
    assert!(a.run(["scan", "cities"]).ok().contains("\"v\", \"expires_at\": \"2"));
    a.run(["put", "cities", "k", "v", "--ttl", "30"]).fails(&["unit"]);
}

#[test]
fn counters_and_sets_merge_across_sites() {
    let [a, b] = sites(["a", "b"]);
    let _servers = (a.serve(), b.serve());
    assert_eq!(a.run(["incr", "visits", "home"]).ok(), "1\n");
    b.run(["incr", "visits", "home", "-11"]).ok();
    for (site, member) in [(&a, "rust"), (&b, "actors"), (&a, "typo")] {
        site.run(["add", "tags", "post", member]).ok();
    }
    a.run(["remove", "tags", "post", "typo"]).ok();
    for site in [&a, &b] {
        eventually("both merged", || {
            site.run(["get", "visits", "home"]).finish().out == "-10\n"
                && site.run(["get", "tags", "post"]).finish().out == "actors\nrust\n"
        });
    }
    a.run(["del", "tags", "post"]).ok();
    a.run(["get", "tags", "post"]).exits(1);
    a.run(["put", "visits", "home", "3"]).fails(&["pn-counter mode", "`incr`"]);
}

#[test]
fn a_scan_meets_every_bound_given() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    let file = records(5000);
    a.run(["import", "cities", "-"]).input(&file).ok();
    let lines = |range: std::ops::Range<usize>| -> String {
        file.split_inclusive('\n').take(range.end).skip(range.start).collect()
    };
    let scan = |options: &str| a.run(["scan", "cities"].into_iter().chain(options.split(' '))).ok();
    assert_eq!(scan("--prefix città/000012"), lines(120..130));
    assert_eq!(scan("--from città/0000007 --to città/0000009"), lines(7..9));
    assert_eq!(scan("--prefix città/000012 --from città/0000125 --to z"), lines(125..130));
    assert_eq!(scan("--from z --to a"), "");
    assert_eq!(scan("--limit 2"), lines(0..2));
    assert_eq!(scan("--from -5 --limit 2"), lines(0..2));

    let mut command = a.run(["scan", "cities"]).0;
    let mut scanning = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(scanning.stdout.take());
    assert_eq!(scanning.wait_with_output().unwrap().stderr, b"", "a closed pipe is no news");
}

#[test]
fn the_environment_can_name_the_server() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    let status = || grainery(["status"]).env("GRAINERY_SERVER", a.url());
    let with_token = |token: &str| status().env("GRAINERY_TOKEN", token);
    let trusting = |token: &str| with_token(token).env("GRAINERY_CA", a.path("ca.pem"));
    assert!(trusting(&a.secret("clients")).ok().starts_with("site a\n"));

    grainery(["status"]).fails(&["--server", "GRAINERY_SERVER"]);
    status().fails(&["GRAINERY_TOKEN"]);
    trusting("wrong").fails(&["refused the token", "GRAINERY_TOKEN"]);
    let [stranger] = sites(["a"]);
    with_token("any").arg("--ca").arg(stranger.path("ca.pem")).fails(&["not trusted", "--ca"]);
    a.run(["status", "--server", &a.url().replace("https", "http")]).fails(&["use https://"]);
    stranger.run(["status"]).fails(&["cannot reach", &stranger.url()]);
    a.run(["status"]).env("GRAINERY_SERVER", stranger.url()).ok();
}

#[test]
fn a_reseed_is_limited_unless_forced() {
    let [a, b] = sites(["a", "b"]);
    let _servers = (a.serve(), b.serve());
    a.run(["import", "cities", "-"]).input(records(100)).ok();
    let reseed = || b.run(["reseed", "cities", "--from", "a", "--wait"]);
    assert!(reseed().ok().contains("LiveIncremental: 100 rows"));
    assert_eq!(b.run(["scan", "cities"]).ok(), records(100));
    assert!(b.run(["status", "cities"]).ok().contains("an operator asked"));

    reseed().fails(&["too recently", "--force"]);
    reseed().arg("--force").ok();
    b.run(["reseed", "cities", "--from", "z"]).fails(&["no peer `z`"]);
    b.run(["status", "citys"]).fails(&["no tree `citys`"]);
}

#[test]
fn verify_lists_the_ranges_that_differ() {
    let [a, b] = sites(["a", "b"]);
    // Site a cannot ship, so b never hears of its writes. It can still be read from.
    let [nowhere] = sites(["b"]);
    a.configure(&b.url(), &nowhere.url());
    let _servers = (a.serve(), b.serve());
    a.run(["import", "cities", "-"]).input(records(2000)).ok();
    b.run(["reseed", "cities", "--from", "a", "--wait"]).ok();
    let verify = || b.run(["verify", "cities", "--with", "a"]);
    assert!(verify().ok().contains("2000 rows"));

    a.run(["put", "cities", "città/0001000", "changed"]).ok();
    let differs = verify().exits(1);
    let bounds: Vec<_> = differs.out.split('"').skip(1).step_by(2).collect();
    assert!(
        matches!(bounds[..], [from, to] if (from..to).contains(&"città/0001000")),
        "{differs:?}"
    );
    assert!(differs.err.contains("not yet applied"), "{differs:?}");
}

#[tokio::test]
async fn a_repair_mends_a_page_that_was_damaged_on_disk() {
    let [a, b] = sites(["a", "b"]);
    let _at_a = a.serve();
    a.run(["import", "cities", "-"]).input(records(12_000)).ok();
    let at_b = b.serve();
    a.settle("cities");
    at_b.stop();
    let store = Sled::open(b.path("data")).unwrap();
    let (page, _) = store.scan(b"tree/page/", b"tree/page0", 1).await.unwrap().remove(0);
    put(&store, page, "rot").await.unwrap();
    drop(store);

    let _at_b = b.serve();
    b.run(["scan", "cities"]).fails(&["damaged"]);
    let verify = || b.run(["verify", "cities", "--with", "a"]);
    assert!(verify().exits(1).err.contains("--repair"));
    assert!(verify().arg("--repair").ok().contains("is the same"));
    assert!(b.status("cities")["seeded_rows"].as_u64().unwrap() < 2000);
    assert_eq!(b.run(["scan", "cities"]).ok(), records(12_000));
}

#[test]
fn a_watch_follows_the_site_through_a_restart() {
    let [a] = sites(["a"]);
    let server = a.serve();
    let mut command = a.run(["status", "--json", "--watch"]).0;
    let mut watching = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(watching.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(!lines.next().unwrap().contains("newcomer"));
    drop(server);
    let _server = a.serve();
    a.run(["put", "newcomer", "k", "v"]).ok();
    assert!(lines.take(60).any(|line| line.contains("newcomer")));
    assert_eq!(watching.wait().unwrap().code(), Some(141));
}

#[test]
fn help_and_completions_cover_every_command() {
    let help = grainery(["--help"]).ok();
    let scripts = ["bash", "zsh", "fish"].map(|shell| grainery(["completions", shell]).ok());
    let local = ["demo", "init", "serve", "sim"];
    let remote = "put get del incr add remove scan import status reseed verify backup restore";
    for command in remote.split(' ').chain(local) {
        assert!(help.contains(&format!("\n  {command} ")), "{command}");
        assert!(scripts.iter().all(|script| script.contains(command)), "{command}");
        let own = grainery([command, "--help"]).ok();
        assert_eq!(own.contains("--server"), !local.contains(&command), "{own}");
    }
    grainery(["scna"]).fails(&["scan"]);
}
