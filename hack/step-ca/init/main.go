// Command step-ca-init writes the keys and the configuration of a throwaway step-ca. See hack/step-ca-init.
package main

import (
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"time"

	"go.step.sm/crypto/jose"
	"go.step.sm/crypto/keyutil"
	"go.step.sm/crypto/pemutil"
	"go.step.sm/crypto/randutil"
	"go.step.sm/crypto/x509util"
)

// More than the 20 that fit on the first page of /provisioners.
const decoys = 25

type object = map[string]any

func main() {
	log.SetFlags(0)
	if len(os.Args) < 4 {
		log.Fatal("usage: step-ca-init DIR HOST PORT [EXTRA_SAN...]")
	}
	dir, host, port := must(filepath.Abs(os.Args[1])), os.Args[2], os.Args[3]
	check(os.MkdirAll(dir, 0o700))
	check(os.Chdir(dir))

	root, rootKey := newAuthority("root", nil, nil)
	_, key := newAuthority("intermediate", root, rootKey)
	must(pemutil.Serialize(key, pemutil.ToFile("intermediate.key", 0o600)))

	password := must(randutil.Alphanumeric(32))
	provisioners, kid := newProvisioners(password)
	write("password", password+"\n")
	write("kid", kid)
	write("ca.json", string(must(json.MarshalIndent(object{
		"root":     filepath.Join(dir, "root.crt"),
		"crt":      filepath.Join(dir, "intermediate.crt"),
		"key":      filepath.Join(dir, "intermediate.key"),
		"address":  net.JoinHostPort(host, port),
		"dnsNames": append([]string{host}, os.Args[4:]...),
		"db":       object{"type": "badgerv2", "dataSource": filepath.Join(dir, "db")},
		"authority": object{
			"claims":       object{"minTLSCertDuration": "5s", "maxTLSCertDuration": "24h"},
			"provisioners": provisioners,
		},
	}, "", "  "))))
}

// newAuthority writes NAME.crt. Without a parent, it signs itself.
func newAuthority(name string, parent *x509.Certificate, parentKey crypto.Signer) (*x509.Certificate, crypto.Signer) {
	key := must(keyutil.GenerateDefaultSigner())
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "step-ca test " + name},
		NotBefore:             time.Now().Add(-time.Hour),
		NotAfter:              time.Now().AddDate(1, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
	if parent == nil {
		parent, parentKey = template, key
	}
	certificate := must(x509util.CreateCertificate(template, parent, key.Public(), parentKey))
	must(pemutil.Serialize(certificate, pemutil.ToFile(name+".crt", 0o644)))
	return certificate, key
}

// newProvisioners puts the one that the password opens last, and gives its key id.
func newProvisioners(password string) (all []object, kid string) {
	for i := 0; i < decoys; i++ {
		key := must(jose.GenerateJWK("EC", "P-256", "ES256", "sig", "", 0))
		key.KeyID = must(jose.Thumbprint(key))
		all = append(all, object{"type": "JWK", "name": fmt.Sprint("decoy-", i), "key": key.Public()})
	}
	// Not a second "autocert": step-ca refuses to start with two provisioners of one name.
	locked, _ := newProvisioner("autocert-locked", "another "+password)
	usable, kid := newProvisioner("autocert", password)
	ofKind := func(kty, curve, algorithm string) object { return newOfKind(kty, curve, algorithm, password) }
	return append(all, locked, ofKind("EC", "P-384", "ES384"), ofKind("EC", "P-521", "ES512"),
		ofKind("OKP", "Ed25519", "EdDSA"), ofKind("RSA", "", "RS256"), usable), kid
}

// newOfKind is named after its algorithm. Its template takes the usages, O and OU from the request, as docs/tasks/autocert.md shows.
func newOfKind(kty, curve, algorithm, password string) object {
	key := must(jose.GenerateJWK(kty, curve, algorithm, "sig", "", 2048))
	key.KeyID = must(jose.Thumbprint(key))
	encrypted := must(must(jose.EncryptJWK(key, []byte(password))).CompactSerialize())
	template := `{"subject": {"commonName": {{ toJson .Subject.CommonName }}, "organization": {{ toJson .Token.o }}, "organizationalUnit": {{ toJson .Token.ou }}},
		"sans": {{ toJson .SANs }}, "keyUsage": ["digitalSignature"],
		"extKeyUsage": {{ toJson (default (list "serverAuth" "clientAuth") .Insecure.User.extKeyUsage) }}}`
	return object{
		"type": "JWK", "name": algorithm, "key": key.Public(), "encryptedKey": encrypted,
		"options": object{"x509": object{"template": template}},
	}
}

func newProvisioner(name, password string) (provisioner object, kid string) {
	key, encrypted, err := jose.GenerateDefaultKeyPair([]byte(password))
	check(err)
	return object{"type": "JWK", "name": name, "key": key, "encryptedKey": must(encrypted.CompactSerialize())}, key.KeyID
}

func write(name, text string) {
	check(os.WriteFile(name, []byte(text), 0o600))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
