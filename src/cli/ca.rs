//! `gatehouse ca`

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{input, print, target::Target};
use crate::{
    ca::{
        Stored,
        notes::{Note, Notes},
        recovery,
        rotation::{self, Schedule, Step},
    },
    cluster::{consumers::Consumers, installed::Installed, namespaces, pods},
    config::{Config, IssuerConfig},
    issuer::store::CaStore,
    pki::{Cert, chain},
    text::message,
    workload::{annotations, pod::Pod},
};

const MAX_CHAIN: usize = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start replacing the workload root, and list the pods that will need a restart
    #[command(
        after_help = "The operator does the rest. It publishes the new root, waits until pods trust it, and starts to sign with it.\nIt removes the old root once the last certificate from it has expired.\nFollow the progress with `gatehouse status`."
    )]
    Rotate(Target),
    /// Create a new workload root after the old one was lost
    #[command(
        after_help = "Running pods trust only the lost root until their trust bundle is updated.\nIf there is a backup, restore that instead."
    )]
    Init(Target),
    /// Print a CSR for a new intermediate, whose key stays in the cluster
    #[command(
        after_help = "This needs `ca.imported: true` in the config.\nIt prints the same CSR each time, until the intermediate for that CSR is imported and in use."
    )]
    Request(Target),
    /// Import the intermediate that your CA signed for `gatehouse ca request`
    #[command(after_help = "Example:\n  gatehouse ca import intermediate.p7b root.crt")]
    Import {
        /// The intermediate and its chain up to the root, as PEM, DER or PKCS#7, in any order; - reads standard input
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        target: Target,
    },
}

pub async fn run(command: Command) -> Result<()> {
    let (Command::Rotate(target)
    | Command::Init(target)
    | Command::Request(target)
    | Command::Import { target, .. }) = &command;
    let installed = target.connect().await?;
    ensure!(
        installed.exists().await?,
        "there is no installation {}; check --namespace and --service-name",
        installed.installation
    );
    let config = installed.config().await?;
    let (store, schedule) =
        (CaStore::workload(&installed.client, &installed.installation), Schedule::workload(&config));
    match (command, config.issuer()) {
        (Command::Init(_), _) => init(&store, &schedule).await,
        (Command::Rotate(_), IssuerConfig::BuiltIn) => rotate(&installed, &config, &store, &schedule).await,
        (Command::Rotate(_), IssuerConfig::Supplied { .. }) => {
            bail!("the CA is your own (`ca.secretName`); to rotate it, put the new CA in that Secret")
        }
        (Command::Rotate(_), IssuerConfig::Vault(_)) => {
            bail!(
                "Vault holds the root, so rotate it there; Gatehouse picks up the new root when it next renews its intermediate"
            )
        }
        (Command::Rotate(_), IssuerConfig::Imported) => {
            bail!(
                "the root is your own (`ca.imported`); to change it, have the new root sign the CSR from `gatehouse ca request`, then run `gatehouse ca import`"
            )
        }
        (Command::Rotate(_), IssuerConfig::StepCa(_)) => {
            bail!("step-ca is the issuer, so its root is managed there")
        }
        (Command::Request(_), IssuerConfig::Imported) => {
            Ok(print(await_leader(&store, |notes| notes.get(Note::Request).map(String::from)).await?)?)
        }
        (Command::Import { files, .. }, IssuerConfig::Imported) => import(&store, &files).await,
        (Command::Request(_) | Command::Import { .. }, _) => {
            bail!(
                "set `config.ca.imported: true` in the chart's values first; the current CA keeps signing until you import an intermediate"
            )
        }
    }
}

async fn init(store: &CaStore, schedule: &Schedule) -> Result<()> {
    ensure!(store.get().await?.is_none(), "{store} exists; to replace its root, run `gatehouse ca rotate`");
    store.write(None, &recovery::create(schedule, Vec::new(), Timestamp::now())?).await?;
    let done = if schedule.is_built_in() {
        "Created a new root in"
    } else {
        "The configured issuer takes over at once, and the old root is no longer trusted. Created an empty CA in"
    };
    Ok(print(format!(
        "{done} {store}. Recreate any pods that have no Gatehouse renewer, including those that get their certificate from the kubelet.\n"
    ))?)
}

async fn rotate(installed: &Installed, config: &Config, store: &CaStore, schedule: &Schedule) -> Result<()> {
    let before =
        store.load().await?.with_context(|| format!("{store} does not exist; restore it from a backup"))?;
    let begin = |Stored { ca, .. }: &mut Stored| {
        if ca.next.is_none()
            && ca.retiring.is_none()
            && let Some(begun) = schedule.take(Step::Begin, ca, Timestamp::now())?
        {
            *ca = begun;
        }
        Ok(())
    };
    print(match store.update(begin).await? {
        Some(Stored { ca, .. }) => format!("Rotation started: {}.\n", rotation::describe(&ca)),
        None => format!("A rotation is already under way: {}.\n", rotation::describe(&before.ca)),
    })?;
    let (lasting, now) = (
        Consumers::new(&installed.client, config).lasting_secret(&before.ca).await.ok().flatten(),
        Timestamp::now(),
    );
    let schedule = schedule.following(&before, lasting.as_ref().map(|it| it.until));
    let end = schedule.end_of_overlap(now);
    if before.ca.end_of_wait().is_none() && end > now + schedule.overlap() {
        let held = match lasting.filter(|it| before.is_last_to_expire(it.until)) {
            Some(it) => format!(
                "a Service's Secret until {:.0}, when the certificate in {} expires",
                it.until, it.name
            ),
            None => format!("a certificate that was issued earlier until about {end:.0}"),
        };
        print(format!(
            "Apps may hold {held}, so the new root won't sign before then. The old root retires after a second wait, which can be as long.\n"
        ))?;
    }
    let stale = pods_that_keep_their_roots(installed).await?;
    Ok(print(if stale.is_empty() {
        "No pod needs a restart.\n".into()
    } else {
        format!(
            "These pods won't get the new root until they are restarted. Restart pods that use Gatehouse's bootstrapper before the new root \
             starts to sign, and pods that use autocert's images right after it does:\n  {}\n",
            stale.join("\n  ")
        )
    })?)
}

async fn import(store: &CaStore, files: &[PathBuf]) -> Result<()> {
    let certs = files
        .iter()
        .map(|file| input::read(file, MAX_CHAIN, chain::read))
        .collect::<Result<Vec<_>>>()?
        .concat();
    ensure!(
        certs.len() <= chain::MAX_CERTS,
        "there are more than {} certificates; give only the intermediate's chain",
        chain::MAX_CERTS
    );
    store
        .write_notes(&[
            (Note::Import, Some(&Cert::bundle(&certs))),
            (Note::ImportRefused, None),
            (Note::Imported, None),
        ])
        .await?;
    let verdict = |notes: &Notes| {
        // An earlier release does not say which intermediate it has.
        let is_ours =
            notes.get(Note::Imported).is_none_or(|it| certs.iter().any(|cert| cert.fingerprint() == it));
        let overtaken = (!is_ours).then_some("another import came at the same time; run the command again");
        notes
            .get(Note::Import)
            .is_none()
            .then(|| notes.get(Note::ImportRefused).or(overtaken).map(|why| message(&why)))
    };
    match await_leader(store, verdict).await? {
        Some(why) => bail!("nothing was imported: {why}"),
        None => Ok(print(
            "Imported. If pods already trust its root, the intermediate signs from now on. Otherwise it takes over once the new root has reached them; see `gatehouse status`.\n",
        )?),
    }
}

/// The leader answers in the annotations of the CA's Secret.
async fn await_leader<T>(store: &CaStore, answer: impl Fn(&Notes) -> Option<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_mins(1);
    loop {
        if let Some(answer) = answer(&store.notes().await?) {
            return Ok(answer);
        }
        ensure!(
            Instant::now() < deadline,
            "the operator has not answered within a minute; it will handle the request once it is able to, and `gatehouse status` shows what is wrong"
        );
        sleep(Duration::from_millis(200)).await;
    }
}

async fn pods_that_keep_their_roots(installed: &Installed) -> Result<Vec<String>> {
    let of_namespace = async |namespace: String| {
        let mut names = Vec::new();
        let collect = |pod: Pod| {
            let follows_roots = pod.has_our_renewer() || pod.agents().next().is_none();
            if pod.annotation(annotations::STATUS).is_some() && !pod.has_finished() && !follows_roots {
                names.push(format!("{namespace}/{}", pod.metadata.name.unwrap_or_default()));
            }
        };
        pods::for_each(&installed.client, Some(&namespace), collect).await?;
        Ok(names)
    };
    // One after another, thousands of namespaces would take minutes.
    stream::iter(namespaces::enabled(&installed.client).await?)
        .map(of_namespace)
        .buffered(8)
        .try_concat()
        .await
}
