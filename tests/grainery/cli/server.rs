use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::Value;

use super::support::{Server, eventually, grainery, port, records, sites};

#[test]
fn init_and_two_serves_replicate_over_tls_with_nothing_to_edit() {
    let [a, b] = sites(["a", "b"]);
    let at_a = a.serve();
    a.run(["import", "cities", "-"]).input(records(12_000)).ok();
    let at_b = b.serve();
    a.settle("cities");
    assert_eq!(b.run(["scan", "cities"]).ok(), records(12_000));
    assert_eq!(b.status("cities")["phase"], "LiveIncremental");

    b.run(["put", "cities", "from b", "v"]).ok();
    b.settle("cities");
    assert_eq!(a.run(["get", "cities", "from b"]).ok(), "v");
    a.run(["verify", "cities", "--with", "b"]).ok();

    let logs = at_a.stop() + &at_b.stop();
    for secret in [a.secret("clients"), a.secret("peers.b"), b.secret("clients")] {
        assert!(!logs.contains(&secret), "{logs}");
    }
}

#[test]
fn init_keeps_secrets_apart_and_overwrites_nothing() {
    let [a, b, c] = sites(["a", "b", "c"]);
    assert_eq!(a.secret("peers.b"), b.secret("peers.a"));
    assert_ne!(a.secret("peers.b"), c.secret("peers.b"));
    assert_ne!(a.secret("clients"), b.secret("clients"));
    for private in ["secrets.toml", "site.key", "../ca.key"] {
        assert_eq!(fs::metadata(a.path(private)).unwrap().permissions().mode() & 0o077, 0);
    }

    let (before, init) = (a.read("secrets.toml"), |sites| grainery(["init", "--sites", sites]));
    init("a,b").arg(a.path("..")).fails(&["already exists"]);
    assert_eq!(a.read("secrets.toml"), before);
    for (sites, cause) in
        [("x,X", "twice"), ("../x", "letters"), ("x=h:1,y=h:1", "twice"), ("x=h:p", "port")]
    {
        init(sites).arg(a.path("new")).fails(&[cause]);
    }
    assert!(!a.path("new").exists());

    let told = init("x=db.example,y=[2001:db8::1]:8000,z,w").arg(a.path("new")).ok();
    for url in ["db.example:7401", "[2001:db8::1]:8000", "127.0.0.1:7401", "127.0.0.1:7402"] {
        assert!(told.contains(&format!("https://{url}")), "{told}");
    }
    assert!(a.read("new/x/grainery.toml").contains("\nlisten = \"0.0.0.0:7401\""));
}

#[test]
fn init_gives_no_port_of_a_machine_to_two_sites() {
    let dir = tempfile::tempdir().unwrap();
    let init = |sites| grainery(["init", "--sites", sites]).arg(dir.path());
    for sites in ["x=localhost:8000,y=127.0.0.1:8000", "x=h:8000,y=H:8000", "x=h:8000,y=h:10000"] {
        init(sites).fails(&["twice", "site `y`"]);
    }
    let told = init("x=localhost,y,z=[::1],w=127.0.0.1:9402").ok();
    for url in ["localhost:7401", "127.0.0.1:7403", "[::1]:7404"] {
        assert!(told.contains(&format!("https://{url}")), "{told}");
    }
}

#[test]
fn the_configuration_can_be_named_before_serve() {
    let [a] = sites(["a"]);
    let _server = Server::start(grainery(["-c"]).arg(a.path("")).arg("serve"));
    a.run(["status"]).ok();
    grainery(["serve"]).fails(&["--config"]);
}

#[test]
fn a_hand_written_plaintext_site_takes_its_secrets_from_the_environment() {
    let [a, b] = sites(["a", "b"]);
    let [_at_a, _at_b] = [(&a, &b), (&b, &a)].map(|(site, peer)| {
        let lines = format!(
            "\u{feff}site = \"{}\"\ndata_dir = \"data\"\nlisten = \"127.0.0.1:{}\"\n\
             allow_plaintext = true\n\n[peers]\n{} = \"http://127.0.0.1:{}\"\n\n\
             [trees.cities]\nmode = \"lww\"\nwal_max_bytes = 1000000\n[trees.own]\n\
             replicate = false\n[replication]\nwal_max_bytes = \"1GiB\"",
            site.name, site.port, peer.name, peer.port
        );
        site.write("grainery.toml", lines.replace('\n', "\r\n"));
        let serve = site.run(["serve"]).env("GRAINERY_TOKEN", "token");
        let serve = serve.env("LATTICE_REPLICATION_SECRET", format!("of {}", site.name));
        Server::start(serve.env("LATTICE_REPLICATION_ACCEPTED_SECRETS", "of a,of b"))
    });
    let at = |port: u16, words: &str| {
        let command = grainery(["--server", &format!("http://127.0.0.1:{port}")]);
        words
            .split(' ')
            .fold(command.env("GRAINERY_TOKEN", "token"), |command, word| command.arg(word))
    };
    at(a.port, "put own k v").ok();
    at(a.port, "put cities k v").ok();
    eventually("b had it", || at(b.port, "get cities k").finish().out == "v");
    at(b.port, "get own k").exits(1);
    at(b.port, "get cities k").env("GRAINERY_TOKEN", "of a").fails(&["refused the token"]);
    let over_tls = grainery(["status", "--server", &a.url(), "--ca"]).arg(a.path("ca.pem"));
    over_tls.env("GRAINERY_TOKEN", "token").fails(&["use http://"]);
}

#[test]
fn it_reports_metrics_health_and_json_logs_and_keeps_its_data_over_a_stop() {
    let [a] = sites(["a"]);
    let server = Server::start(a.run(["serve", "--log-format", "json"]));
    a.run(["put", "cities", "k", "v"]).ok();
    assert!(a.monitor("/healthz").starts_with("HTTP/1.0 200"));
    let metrics = a.monitor("/metrics");
    assert!(metrics.contains("grainery_calls_total{") && metrics.ends_with("# EOF\n"), "{metrics}");

    let log: Vec<Value> = server.stop().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!((&log[0]["message"], &log[0]["url"]), (&"serving".into(), &a.url().into()));
    assert!(log.iter().all(|event| event["level"] == "INFO"), "{log:?}");
    assert_eq!(log.last().unwrap()["message"], "stopped");

    let elsewhere = format!("127.0.0.1:{}", port());
    let _server = Server::start(a.run(["serve", "--listen", &elsewhere]));
    assert_eq!(
        a.run(["get", "cities", "k", "--server", &format!("https://{elsewhere}")]).ok(),
        "v"
    );
}

#[test]
fn sighup_puts_a_new_token_in_force_unless_the_file_is_broken() {
    let [a] = sites(["a"]);
    let (server, old) = (a.serve(), a.secret("clients"));
    a.edit("secrets.toml", &old, "the new token");
    server.signal("HUP");
    eventually("it reloaded", || server.log().contains("were read again"));
    a.run(["status"]).ok();
    a.run(["status"]).env("GRAINERY_TOKEN", old).fails(&["refused the token"]);

    a.edit("secrets.toml", "secret =", "accepted =");
    server.signal("HUP");
    eventually("it refused", || server.log().contains("the old ones stay"));
    a.run(["status"]).env("GRAINERY_TOKEN", "the new token").ok();
    assert!(!server.log().contains("the new token"));
}
