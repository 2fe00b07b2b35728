import dev.clmlc.Chat;
import dev.clmlc.Generation;
import dev.clmlc.Generator;
import dev.clmlc.Model;
import dev.clmlc.Sampling;
import dev.clmlc.Workspace;

import java.io.File;
import java.util.ArrayList;
import java.util.List;

/**
 * Takes a model, the most tokens, a temperature, the system message and the user's messages. Prints
 * each answer's ending and its pieces in Base64.
 */
final class ChatTurns {
    public static void main(String[] arguments) {
        try (Model model = Model.open(new File(arguments[0]));
                Workspace workspace = workspace();
                Generator generator = new Generator(workspace, model);
                PipedTokenizer tokenizer = new PipedTokenizer(model.getTokenizerFile())) {
            Sampling sampling = new Sampling().setMaxTokens(Integer.parseInt(arguments[1]));
            sampling.setTemperature(Float.parseFloat(arguments[2])).setSeed(7);
            Chat chat = new Chat(generator, tokenizer, model.getTurnMarkers());
            chat.setSystem(arguments[3]);
            List<String> turns = new ArrayList<>();
            for (String message : List.of(arguments).subList(4, arguments.length)) {
                Generation<String> answer = chat.send(message, sampling);
                List<String> pieces = new ArrayList<>();
                answer.forEach(pieces::add);
                turns.addAll(List.of(message, String.join("", pieces)));
                Checks.equal(chat.getTurns(), turns);
                pieces.replaceAll(ChatPrompts::coded);
                System.out.println(answer.getEnding() + " " + String.join(" ", pieces));
            }
        }
    }

    static Workspace workspace() {
        return new Workspace(Checks.CACHE);
    }
}
