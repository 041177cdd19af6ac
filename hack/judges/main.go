// Usage: go-judge FOLDER...
//
// Has Go's libraries judge the files in each folder: tls.crt, tls.key and ca.crt, and the two PKCS#12 stores if they
// are there. It prints a line for each folder, which is "ok" or what is wrong.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	zx509 "github.com/zmap/zcrypto/x509"
	"github.com/zmap/zlint/v3"
	"github.com/zmap/zlint/v3/lint"
	"software.sslmate.com/src/go-pkcs12"
)

const password = "changeit"

type folder string

func main() {
	for _, path := range os.Args[1:] {
		verdict := "ok"
		if err := folder(path).judge(); err != nil {
			verdict = strings.ReplaceAll(err.Error(), "\n", "; ")
		}
		fmt.Println(verdict)
	}
}

func (f folder) judge() error {
	chain, err := f.certificates("tls.crt")
	if err != nil {
		return err
	}
	roots, err := f.certificates("ca.crt")
	if err != nil {
		return err
	}
	return errors.Join(f.handshake(roots), lintOurs(chain, roots), f.svid(chain[0], roots), f.stores(chain, roots))
}

func (f folder) path(name string) string { return filepath.Join(string(f), name) }

// Unlike a CertPool, this skips nothing that it can't read.
func (f folder) certificates(name string) ([]*x509.Certificate, error) {
	rest, err := os.ReadFile(f.path(name))
	if err != nil {
		return nil, err
	}
	var der []byte
	for block, rest := pem.Decode(rest); block != nil; block, rest = pem.Decode(rest) {
		der = append(der, block.Bytes...)
	}
	if der == nil {
		return nil, fmt.Errorf("%s has no certificate", name)
	}
	return x509.ParseCertificates(der)
}

func (f folder) handshake(roots []*x509.Certificate) error {
	identity, err := tls.LoadX509KeyPair(f.path("tls.crt"), f.path("tls.key"))
	if err != nil {
		return err
	}
	pool := x509.NewCertPool()
	for _, root := range roots {
		pool.AddCert(root)
	}
	config := &tls.Config{
		Certificates: []tls.Certificate{identity},
		RootCAs:      pool,
		ClientCAs:    pool,
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ServerName:   "web.shop.svc",
	}
	listener, err := tls.Listen("tcp", "127.0.0.1:0", config)
	if err != nil {
		return err
	}
	defer listener.Close()
	go func() {
		if server, err := listener.Accept(); err == nil {
			server.Write([]byte{1})
			server.Close()
		}
	}()
	client, err := tls.Dial("tcp", listener.Addr().String(), config)
	if err != nil {
		return err
	}
	defer client.Close()
	// In TLS 1.3, a client learns only from its first read that the server has refused it.
	_, err = io.ReadFull(client, make([]byte, 1))
	return err
}

// Lints the leaf, and the CAs that Gatehouse has made or asked for.
func lintOurs(chain, roots []*x509.Certificate) error {
	registry, err := lint.GlobalRegistry().Filter(lint.FilterOptions{
		IncludeSources: lint.SourceList{lint.RFC5280, lint.RFC5480, lint.RFC3279},
	})
	if err != nil {
		return err
	}
	var faults []error
	for index, cert := range slices.Concat(chain, roots) {
		if index > 0 && !strings.HasPrefix(cert.Subject.CommonName, "Gatehouse") {
			continue
		}
		parsed, err := zx509.ParseCertificate(cert.Raw)
		if err != nil {
			return err
		}
		for name, result := range zlint.LintCertificateEx(parsed, registry).Results {
			if result.Status >= lint.Error {
				faults = append(faults, fmt.Errorf("zlint: %s: %s %s", cert.Subject, name, result.Details))
			}
		}
	}
	return errors.Join(faults...)
}

func (f folder) svid(leaf *x509.Certificate, roots []*x509.Certificate) error {
	if len(leaf.URIs) == 0 {
		return nil
	}
	svid, err := x509svid.Load(f.path("tls.crt"), f.path("tls.key"))
	if err != nil {
		return err
	}
	_, _, err = x509svid.Verify(svid.Certificates, x509bundle.FromX509Authorities(svid.ID.TrustDomain(), roots))
	return err
}

func (f folder) stores(chain, roots []*x509.Certificate) error {
	keyStore, err := os.ReadFile(f.path("keystore.p12"))
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	_, leaf, above, err := pkcs12.DecodeChain(keyStore, password)
	if err != nil {
		return fmt.Errorf("keystore.p12: %w", err)
	}
	trustStore, err := os.ReadFile(f.path("truststore.p12"))
	if err != nil {
		return err
	}
	trusted, err := pkcs12.DecodeTrustStore(trustStore, password)
	if err != nil {
		return fmt.Errorf("truststore.p12: %w", err)
	}
	stored := slices.Concat([]*x509.Certificate{leaf}, above, trusted)
	if !slices.EqualFunc(stored, slices.Concat(chain, roots), (*x509.Certificate).Equal) {
		return errors.New("the stores hold other certificates than the PEM files")
	}
	return nil
}
