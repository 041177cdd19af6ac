//! `gatehouse ca`

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{input, print, rotate, target::Target};
use crate::{
    ca::{
        notes::{Note, Notes},
        recovery,
        rotation::Schedule,
    },
    cli::rotate::RotateArgs,
    config::IssuerConfig,
    issuer::store::CaStore,
    pki::{Cert, CertFile},
    text::message,
};

const MAX_CHAIN: usize = 1 << 20;
/// No real chain has this many. They have to fit into an annotation.
const MAX_CERTS: usize = 32;

#[derive(clap::Subcommand)]
pub enum CaCommand {
    /// Replace the workload root or the intermediate, while pods keep running
    Rotate(RotateArgs),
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

pub async fn run(command: CaCommand) -> Result<()> {
    let (CaCommand::Rotate(RotateArgs { target, .. })
    | CaCommand::Init(target)
    | CaCommand::Request(target)
    | CaCommand::Import { target, .. }) = &command;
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
        (CaCommand::Init(_), _) => init(&store, &schedule).await,
        (CaCommand::Rotate(args), _) => {
            rotate::Rotation { installed: &installed, config: &config, store: &store, args: &args }
                .run()
                .await
        }
        (CaCommand::Request(_), IssuerConfig::Imported) => {
            Ok(print(await_leader(&store, |notes| notes.get(Note::Request).map(String::from)).await?)?)
        }
        (CaCommand::Import { files, .. }, IssuerConfig::Imported) => import(&store, &files).await,
        (CaCommand::Request(_) | CaCommand::Import { .. }, _) => {
            bail!(
                "set `config.ca.imported: true` in the chart's values first; the current CA keeps signing until you import an intermediate"
            )
        }
    }
}

async fn init(store: &CaStore, schedule: &Schedule) -> Result<()> {
    ensure!(store.get().await?.is_none(), "{store} exists; to replace its root, run `gatehouse ca rotate`");
    store.write(None, &recovery::create(schedule, Vec::new(), Timestamp::now())?).await?;
    let recreate =
        "pods that have no Gatehouse renewer, including those that get their certificate from the kubelet";
    Ok(print(if schedule.is_built_in() {
        format!("Created a new root in {store}. Recreate any {recreate}.\n")
    } else {
        format!(
            "Created an empty CA in {store}. The configured issuer takes over at once, and only its root is trusted from then on.\n\
             If that root is unchanged, peers still accept every earlier certificate, and whatever an earlier intermediate signs, until that expires.\n\
             If it is a new root, recreate any {recreate}.\n"
        )
    })?)
}

async fn import(store: &CaStore, files: &[PathBuf]) -> Result<()> {
    let read = |bytes: &[u8]| CertFile::read(bytes)?.whole();
    let certs = files.iter().map(|file| input::read(file, MAX_CHAIN, read)).collect::<Result<Vec<_>>>()?;
    let certs = Cert::sorted(certs.iter().flatten());
    ensure!(
        certs.len() <= MAX_CERTS,
        "there are more than {MAX_CERTS} certificates; give only the intermediate's chain"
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
