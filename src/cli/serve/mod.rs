//! `grainery serve`: one silo, from its start to its graceful stop.

mod home;
mod monitoring;
mod signals;
mod site;

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use grainery::{
    Silo, SiloOptions,
    grpc::{Secrets, Services, tonic::transport::Identity},
};
use tokio::{net::TcpListener, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use self::{
    home::Home,
    signals::{Signal, Signals},
};
use super::{
    Error, Outcome, Result,
    config::Config,
    error::{Attempt, fail},
};

/// How long calls in flight are given as the server stops. A peer's snapshot resumes later.
const GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_line_help = true, override_usage = "grainery serve [OPTIONS] --config <FILE>")]
pub struct Serve {
    /// The configuration file, or a site's directory as `init` wrote it
    // Were it required, clap would not take it from before the command's name.
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use this in place of `listen`, so that silos can share one file
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// Use this in place of `metrics_listen`
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<SocketAddr>,
    /// Use this in place of `silo_listen`
    #[arg(long, value_name = "ADDRESS")]
    silo_listen: Option<SocketAddr>,
    /// Use this in place of `silo_advertise`
    #[arg(long, value_name = "ADDRESS")]
    silo_advertise: Option<String>,
    /// What to log: a level, or a filter such as `info,grainery_tree=debug`
    #[arg(long, value_name = "FILTER", env = "GRAINERY_LOG", default_value = "info")]
    log: String,
    /// How to write the log, which goes to standard error
    #[arg(long, value_name = "FORMAT", env = "GRAINERY_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Serve {
    pub async fn run(self) -> Result<Outcome> {
        self.start_logging()?;
        let config = self.configuration()?;
        let mut signals = Signals::listen().cannot("listen for signals")?;
        let stored = config.secrets()?;
        let secrets = Secrets::new(stored.keyrings(&config)?)?;
        let identity = config.identity()?;
        if identity.is_none() && !config.allow_plaintext {
            fail!(
                "{}: TLS is required; add a [tls] section with `certificate` and `key`, as \
                 `grainery init` does, or set `allow_plaintext = true`",
                config.path.display()
            );
        }
        let replication = site::replication(&config, &secrets)
            .or_else(|why| fail!("{}: {why}", config.path.display()))?;

        let home = Home::open(&config).await?;
        let listener = bind(config.listen, "listen").await?;
        let monitor = match config.metrics_listen {
            Some(address) => Some(bind(address, "metrics_listen").await?),
            None => None,
        };
        let builder = home.settle(replication.install(Silo::builder()), &config, &stored).await?;
        let silo = builder.options(|options| tune(options, &config)).start().await?;

        let mut services = Services::new(&silo, secrets.clone())?;
        if let Some(most) = config.max_exports {
            services = services.max_exports(most.get().into());
        }
        let services = services.allow_plaintext(config.allow_plaintext);
        let url = format!("{}://{}", config.scheme(), local_address(&listener)?);
        let identity = identity.map(|pem| Identity::from_pem(pem.certificate, pem.key));
        let mut server = services.serve(listener, identity)?;
        let stopping = CancellationToken::new();
        let metrics = monitor.as_ref().map(local_address).transpose()?.map(tracing::field::display);
        if let Some(listener) = monitor {
            tokio::spawn(monitoring::serve(listener, silo.client(), stopping.clone()));
        }
        info!(site = config.site, url, metrics, "serving");

        let mut changed_mode = pin!(site::changed_mode(&config, &silo));
        let outcome = loop {
            tokio::select! {
                biased;
                _ = silo.ended() => fail!("the cluster declared this silo dead; start it again"),
                ended = &mut server => fail!("the gRPC server ended by itself: {ended:?}"),
                why = &mut changed_mode => break Err(Error::Explained(why)),
                signal = signals.next() => match signal {
                    Signal::Reload => reload(&config.path, &secrets),
                    Signal::Stop => break Ok(Outcome::Success),
                },
            }
        };
        info!("stopping");
        stopping.cancel();
        services.drain();
        let stop = async {
            if timeout(GRACE, server).await.is_err() {
                warn!("some calls were still running, and are cut short");
            }
            silo.stop().await;
        };
        tokio::select! {
            biased;
            () = stop => home.close(),
            () = signals.stop() => return Err(Error::Interrupted),
        }
        info!("stopped");
        outcome
    }

    fn configuration(&self) -> Result<Config> {
        let Some(path) = &self.config else {
            fail!("no site is named; pass --config FILE, which `grainery init` can write");
        };
        let mut config = Config::load(path)?;
        config.listen = self.listen.unwrap_or(config.listen);
        config.metrics_listen = self.metrics_listen.or(config.metrics_listen);
        if self.silo_listen.is_some() || self.silo_advertise.is_some() {
            let Some(cluster) = &mut config.cluster else {
                fail!("--silo-listen and --silo-advertise need a [cluster] section");
            };
            // A silo takes one that has its address for its own earlier run, and evicts it.
            if cluster.silo_advertise.is_some() && self.silo_advertise.is_none() {
                fail!("the file sets `silo_advertise`, so --silo-listen needs --silo-advertise");
            }
            cluster.silo_listen = self.silo_listen.unwrap_or(cluster.silo_listen);
            cluster.silo_advertise.clone_from(&self.silo_advertise);
        }
        Ok(config)
    }

    fn start_logging(&self) -> Result<()> {
        // So that a misspelt level, which reads as a module's name, does not silence the log.
        let filter = format!("{},{}", LevelFilter::WARN, self.log);
        let filter = EnvFilter::try_new(filter).cannot("read the filter of --log")?;
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
        match self.log_format {
            LogFormat::Json => log.json().flatten_event(true).init(),
            LogFormat::Text if io::stderr().is_terminal() => log.with_target(false).init(),
            LogFormat::Text => log.with_target(false).with_ansi(false).init(),
        }
        Ok(())
    }
}

fn tune(options: &mut SiloOptions, config: &Config) {
    if let Some(size) = config.cache_bytes {
        options.max_weight = size.0.try_into().unwrap_or(usize::MAX);
    }
    options.stop_timeout = config.stop_timeout.unwrap_or(options.stop_timeout);
}

async fn bind(address: SocketAddr, option: &str) -> Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => fail!(
            "cannot listen on {address}: the port is already in use; stop what is using it, or \
             change `{option}`"
        ),
        bound => bound.cannot(format_args!("listen on {address}, the address in `{option}`")),
    }
}

fn local_address(listener: &TcpListener) -> Result<SocketAddr> {
    listener.local_addr().cannot("tell which port was opened")
}

fn reload(path: &Path, secrets: &Secrets) {
    let replace = |config: Config| Ok(secrets.replace(config.secrets()?.keyrings(&config)?)?);
    match Config::load(path).and_then(replace) {
        Ok(()) => info!("the secrets were read again"),
        Err(error) => error!(%error, "the secrets could not be read again, so the old ones stay"),
    }
}
