//! A real Vault, set up by the manual's commands as they are printed.

use serde_json::json;

use crate::support::{
    Scratch,
    cluster::{Cluster, NODE_ADDRESS},
    manual::{commands, shell},
    openssl,
    process::run,
    space::app,
    vault::Vault,
};

#[test]
fn the_manuals_commands_are_all_that_vault_needs() {
    let (cluster, vault, dir) = (Cluster::empty(), Vault::empty(NODE_ADDRESS, false), Scratch::new());
    let page = include_str!("../../../docs/tasks/issuers.md");
    let type_in = |commands: &str| {
        run(shell(&cluster, commands).envs(vault.environment()).current_dir(dir.path(""))).unwrap()
    };
    type_in(&commands(page, "Vault and OpenBao"));
    cluster.upgrade(&json!({"config": {"ca": vault.config()}}).to_string());
    let space = cluster.space("vault");
    space.run(&app("web", "web.vault.svc"));
    openssl::verify(&space.first_chain("web"), &type_in("vault read -field=certificate pki/cert/ca"))
        .unwrap();
    type_in(
        "kubectl delete namespace vault-auth --wait=false; kubectl delete clusterrolebinding vault-reviewer",
    );
}
