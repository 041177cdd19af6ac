import java.io.IOException;
import java.io.InputStream;
import java.net.InetAddress;
import java.net.Socket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.Base64;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLParameters;
import javax.net.ssl.SSLServerSocket;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.TrustManagerFactory;

/**
 * Makes an mTLS handshake with the files in each folder: the PKCS#12 stores if they are there, and otherwise tls.crt,
 * tls.key and ca.crt. It prints a line for each folder, which is "ok" or what is wrong.
 */
public final class Judge {
    private static final char[] PASSWORD = "changeit".toCharArray();

    private Judge() {}

    public static void main(String[] folders) {
        for (String folder : folders) {
            try {
                handshake(context(Path.of(folder)));
                System.out.println("ok");
            } catch (IOException | GeneralSecurityException fault) {
                System.out.println(fault.toString().replace('\n', ' '));
            }
        }
    }

    private static SSLContext context(Path folder) throws IOException, GeneralSecurityException {
        KeyStore keys = store(folder.resolve("keystore.p12"));
        KeyStore roots = store(folder.resolve("truststore.p12"));
        if (!Files.exists(folder.resolve("keystore.p12"))) {
            Certificate[] chain = certificates(folder.resolve("tls.crt"));
            String base64 = Files.readString(folder.resolve("tls.key")).replaceAll("-----.*-----", "");
            var key = new PKCS8EncodedKeySpec(Base64.getMimeDecoder().decode(base64));
            var factory = KeyFactory.getInstance(chain[0].getPublicKey().getAlgorithm());
            keys.setKeyEntry("site", factory.generatePrivate(key), PASSWORD, chain);
            for (Certificate root : certificates(folder.resolve("ca.crt"))) {
                roots.setCertificateEntry("root-" + roots.size(), root);
            }
        }
        var keyManagers = KeyManagerFactory.getInstance(KeyManagerFactory.getDefaultAlgorithm());
        keyManagers.init(keys, PASSWORD);
        var trustManagers = TrustManagerFactory.getInstance("PKIX");
        trustManagers.init(roots);
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(keyManagers.getKeyManagers(), trustManagers.getTrustManagers(), null);
        return context;
    }

    /** It is empty if there is no such file. */
    private static KeyStore store(Path file) throws IOException, GeneralSecurityException {
        KeyStore store = KeyStore.getInstance("PKCS12");
        try (InputStream bytes = Files.exists(file) ? Files.newInputStream(file) : null) {
            store.load(bytes, PASSWORD);
        }
        return store;
    }

    private static Certificate[] certificates(Path file) throws IOException, GeneralSecurityException {
        try (InputStream bytes = Files.newInputStream(file)) {
            return CertificateFactory.getInstance("X.509").generateCertificates(bytes).toArray(Certificate[]::new);
        }
    }

    private static void handshake(SSLContext context) throws IOException {
        InetAddress host = InetAddress.getByAddress("web.shop.svc", new byte[] {127, 0, 0, 1});
        try (var listener = (SSLServerSocket) context.getServerSocketFactory().createServerSocket(0, 1, host);
                var client = (SSLSocket) context.getSocketFactory().createSocket(host, listener.getLocalPort())) {
            listener.setNeedClientAuth(true);
            new Thread(() -> greet(listener)).start();
            SSLParameters parameters = client.getSSLParameters();
            parameters.setEndpointIdentificationAlgorithm("HTTPS");
            client.setSSLParameters(parameters);
            if (client.getInputStream().read() != 1) {
                throw new IOException("the server has refused the client");
            }
        }
    }

    private static void greet(SSLServerSocket listener) {
        try (Socket server = listener.accept()) {
            server.getOutputStream().write(1);
        } catch (IOException fault) {
            System.err.println(fault);
        }
    }
}
