import dev.clmlc.Chat;
import dev.clmlc.ClmlcException;
import dev.clmlc.Generator;
import dev.clmlc.Model;
import dev.clmlc.TurnMarkers;
import dev.clmlc.Workspace;

import java.io.File;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * Takes a language model and a file of conversations, and prints the text and the ids of each, or
 * why it is refused. A line has a model, whether it thinks, the system message or "-", and the
 * turns. Texts are in Base64. With "ids" in the second place, it prints no text.
 */
final class ChatPrompts {
    private static final Map<String, PipedTokenizer> TOKENIZERS = new HashMap<>();

    public static void main(String[] arguments) throws Exception {
        try (Model model = Model.open(new File(arguments[0]));
                Workspace workspace = ChatTurns.workspace();
                Generator generator = new Generator(workspace, model)) {
            for (String line : Files.readAllLines(Path.of(arguments[1]))) {
                try {
                    System.out.println(prompt(generator, line.split("\t", -1)));
                } catch (ClmlcException error) {
                    System.out.println(coded(error.getKind() + " " + error.getMessage()) + " null");
                }
            }
        }
    }

    private static String prompt(Generator generator, String[] words) {
        try (Model model = Model.open(new File(words[0]))) {
            byte[] file = model.getTokenizerFile();
            PipedTokenizer tokenizer =
                    TOKENIZERS.computeIfAbsent(
                            new String(file, StandardCharsets.UTF_8),
                            key -> new PipedTokenizer(file));
            TurnMarkers markers = model.getTurnMarkers();
            if (words[1].equals("False")) markers = markers.withoutThinking();
            List<String> turns = Arrays.stream(words).skip(3).map(ChatPrompts::text).toList();
            Chat chat = new Chat(generator, tokenizer, markers);
            chat.setSystem(words[2].equals("-") ? null : text(words[2]));
            chat.setTurns(turns.subList(0, turns.size() - 1));
            int[] ids = chat.encode(turns.get(turns.size() - 1));
            boolean hasText = !words[1].equals("ids");
            String text = hasText ? markers.render(chat.getSystem(), turns) : "";
            return coded(text) + " " + Arrays.toString(ids);
        }
    }

    static String text(String coded) {
        return new String(Base64.getDecoder().decode(coded), StandardCharsets.UTF_8);
    }

    static String coded(String text) {
        return Base64.getEncoder().encodeToString(text.getBytes(StandardCharsets.UTF_8));
    }
}
